// All that readers know of how modules of format 1 were written before. test/formats holds one of each kind.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <string_view>

#include "lib/runtime/format.h"

namespace kiln {

struct MigratedHeader {
  format::Header header;
  bool hasChecksums;
};

/// Today's header, from a stored one of any length. Of the oldest, only the place of the weights is kept.
MigratedHeader migrateHeader(std::string_view stored);

/// Adds the fields that the metadata lacks.
void migrateMetadata(nlohmann::json& metadata);

/// The checksum of `weights`, by the rule that `sums` were written with.
uint64_t weightsChecksumFor(const format::Checksums& sums, std::string_view weights);

}  // namespace kiln
