#include "lib/module/migrations.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>

#include "lib/runtime/checksum.h"
#include "lib/runtime/weights_checksum.h"

namespace kiln {
namespace {

// The oldest header had `weights` in the place of `frame`. Since then, headers have only grown at their end.
constexpr size_t kOldestHeaderBytes = 312;
// With this mark, the weights have a `Checksum` like the code's.
constexpr uint64_t kFirstChecksumsMark = 0x0a4d55534e4c494b;  // "KILNSUM\n"

}  // namespace

MigratedHeader migrateHeader(std::string_view stored) {
  format::Header header;
  std::memcpy(static_cast<void*>(&header), stored.data(), std::min(stored.size(), sizeof(header)));
  if (stored.size() == kOldestHeaderBytes) header = {.weights = {header.frame.position, header.frame.count}};
  return {header, stored.size() > offsetof(format::Header, codeSections)};
}

void migrateMetadata(nlohmann::json& metadata) {
  using Json = nlohmann::json;
  Json& needs = metadata.at("requirements");
  const bool isAndroid = needs.at("triple").get<std::string>().ends_with("android");
  needs.emplace("os", isAndroid ? "android" : "linux");
  needs.emplace("weights_file", false);
  needs.emplace("cuda_architectures", Json::array());
  needs.emplace("cuda_driver", 0);
  metadata.at("memory").emplace("image_bytes", 0);
  metadata.emplace("weights_checksum", "");
  metadata.emplace("variants", Json::array());
}

uint64_t weightsChecksumFor(const format::Checksums& sums, std::string_view weights) {
  if (sums.mark == kFirstChecksumsMark)
    return format::Checksum().add(weights.data(), std::ssize(weights)).value();
  return format::weightsChecksum(weights.data(),
                                 std::ssize(weights) / format::kChecksumLine * format::kChecksumLine);
}

}  // namespace kiln
