// Small string helpers, and the rules that keep text from a model harmless in what Kiln writes.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <vector>

namespace kiln {

template <typename Range, typename ToText>
std::string join(const Range& items, std::string_view separator, ToText toText) {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    text += toText(item);
    first = false;
  }
  return text;
}

template <typename Range>
std::string join(const Range& items, std::string_view separator) {
  return join(items, separator, [](const auto& item) { return fmt::format("{}", item); });
}

std::vector<std::string> split(std::string_view text, char separator);

/// Such as "11.7 MB".
std::string displayBytes(int64_t bytes);

/// A C identifier that resembles `name`. Different names may give the same one.
std::string toIdentifier(std::string_view name);

/// `text` in double quotes, on one line, safe inside a C string or comment: escapes are \" \\ and \ooo.
std::string quote(std::string_view text);

/// "; did you mean 'x'?" for the candidate closest to `typed`, or nothing if none is close.
std::string suggestion(std::string_view typed, const std::vector<std::string>& candidates);

}  // namespace kiln
