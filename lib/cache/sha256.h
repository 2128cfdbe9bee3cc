// SHA-256, as 64 hexadecimal digits.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln {

constexpr size_t kSha256Digits = 64;

/// Of the parts, end to end.
std::string sha256(const std::vector<std::string_view>& parts);
std::string sha256OfFile(const std::string& path);

}  // namespace kiln
