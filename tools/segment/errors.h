// Errors that name a file.
#pragma once

#include <filesystem>

#include "lib/support/error.h"

namespace kiln::segment {

namespace fs = std::filesystem;

/// In UTF-8 on every system.
inline std::string textOf(const fs::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

inline fs::path pathOf(std::string_view text) { return std::u8string(text.begin(), text.end()); }

template <typename Action>
decltype(auto) withFile(const fs::path& path, Action&& action) {
  return withContext(textOf(path), std::forward<Action>(action));
}

}  // namespace kiln::segment
