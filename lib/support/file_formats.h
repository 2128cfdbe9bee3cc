// What a file's name tells its reader to expect.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln {

/// Whatever the case of the path's letters. `extension` is in lower case, with its dot.
bool hasExtension(std::string_view path, std::string_view extension);

/// Fails if `path` ends in the extension of a well-known format other than the `written` ones, which hold
/// `contents`. A name that promises nothing passes.
void requireHonestName(const std::string& path, std::string_view contents,
                       const std::vector<std::string>& written);

}  // namespace kiln
