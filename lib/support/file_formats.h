// What a file's name tells its reader to expect.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln {

/// Fails if `path` ends in the extension of a well-known format other than the `written` ones, which hold
/// `contents`. A name that promises nothing passes.
void requireHonestName(const std::string& path, std::string_view contents,
                       const std::vector<std::string>& written);

}  // namespace kiln
