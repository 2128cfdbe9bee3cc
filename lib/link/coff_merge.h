// What `ld -r` does for ELF, and no linker does for COFF.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln {

struct MergedObject {
  std::string bytes;
  /// The functions that it takes from a DLL, sorted.
  std::vector<std::string> imports;
};

/// Joins x86-64 objects into one, whose only global symbol is `symbol`, renamed to `exported`. Its code is
/// one section, so kernels keep their distances in any later link. It defines the runtime's
/// `kiln_code_origin`, and `kiln_payload` as a placeholder that ends the file.
MergedObject mergeCoff(const std::vector<std::string_view>& objects, const std::string& symbol,
                       const std::string& exported);

}  // namespace kiln
