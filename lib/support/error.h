// The two ways in which Kiln fails: the input is wrong, or Kiln is.
#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace kiln {

/// Bad input (exit status 1). The message names the object, the cause and the remedy.
class UserError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bug in Kiln (exit status 70).
class InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw UserError(fmt::format(message, std::forward<Args>(args)...));
}

template <typename... Args>
[[noreturn]] void bug(fmt::format_string<Args...> message, Args&&... args) {
  throw InternalError(fmt::format(message, std::forward<Args>(args)...));
}

/// Runs `action`, and puts `context` before the message of any UserError that it throws.
template <typename Action>
decltype(auto) withContext(std::string_view context, Action&& action) {
  try {
    return action();
  } catch (const UserError& error) {
    fail("{}: {}", context, error.what());
  }
}

}  // namespace kiln

/// Holds an invariant of Kiln's own. Input is checked with `fail`.
#define KILN_CHECK(condition) \
  ((condition) ? void() : ::kiln::bug("{}:{}: check failed: {}", __FILE__, __LINE__, #condition))
