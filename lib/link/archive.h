// Static libraries.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lib/support/output_file.h"

namespace kiln {

struct ArchiveMember {
  std::string name;
  std::string_view object;  ///< An ELF or COFF object, for any processor.
};

/// Writes an `ar` archive with an index of its symbols, and with no date or owner in it.
void writeArchive(AtomicFile& file, const std::vector<ArchiveMember>& members);

/// The ELF `object` with `symbol` renamed to `exported` and all its other definitions made local, so that any
/// number of such objects link into one program.
std::string exportOnly(std::string_view object, const std::string& symbol, const std::string& exported);

}  // namespace kiln
