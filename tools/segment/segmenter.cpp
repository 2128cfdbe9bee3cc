#include "tools/segment/segmenter.h"

#include <nlohmann/json.hpp>

#include <cstring>
#include <fstream>
#include <map>

#include "tools/segment/system.h"

namespace kiln::segment {
namespace {

using Json = nlohmann::ordered_json;

// A system's own loader says only that the file is bad.
void requireThisSystem(const fs::path& module) {
  std::string start(4, '\0');
  std::ifstream(module, std::ios::binary).read(start.data(), std::ssize(start));
  const std::string_view needed = start.starts_with("MZ") ? "Windows" : start == "\177ELF" ? "Linux" : "";
  if (!needed.empty() && needed != systemName()) {
    fail("the module is for {}, and this machine runs {}; compile it with -o NAME.{}", needed, systemName(),
         needed == "Linux" ? "dll" : "so");
  }
}

const KilnApi* loadApi(const fs::path& module) {
  requireThisSystem(module);
  const KilnApi* api =
      reinterpret_cast<KilnEntryPoint>(loadFunction(module, KILN_ENTRY_POINT))(KILN_ABI_VERSION);
  if (api == nullptr)
    fail("it does not serve ABI version {}; use the kiln-segment that came with it", KILN_ABI_VERSION);
  return api;
}

/// The file that --scan named, which the module keeps among its build options.
Json scanDescriptionIn(const Json& metadata) {
  for (const Json& option : metadata.value("options", Json::array())) {
    if (option.at("name") == "--scan") return Json::parse(option.at("value").get<std::string>());
  }
  fail("it takes no scan; make it with `python -m kiln.nnunet`, or with `kiln compile --window --scan`");
}

std::map<int64_t, int64_t> countEach(const Labels& labels, int64_t voxels) {
  std::map<int64_t, int64_t> counts;
  const auto count = [&]<typename Label>(Label) {
    const auto* values = reinterpret_cast<const Label*>(labels.data);
    for (int64_t begin = 0, end = 0; begin < voxels; begin = end) {
      while (end < voxels && values[end] == values[begin]) ++end;
      counts[values[begin]] += end - begin;
    }
  };
  labels.bytesEach == 1 ? count(uint8_t()) : labels.bytesEach == 2 ? count(uint16_t()) : count(uint32_t());
  return counts;
}

}  // namespace

Segmenter::Segmenter(const fs::path& module, KilnOptions options) : api_(loadApi(module)) {
  const Json scan = scanDescriptionIn(Json::parse(api_->metadata()));
  format_ = {.channels = std::ssize(scan.at("channels")),
             .reader = scan.value("reader", "itk") == "itk" ? Reader::Itk : Reader::Nibabel,
             .turnsToRas = scan.value("orientation", "stored") == "RAS"};
  const Json labels = scan.value("labels", Json::object());
  for (const auto& [name, values] : labels.items())
    names_.emplace_back(name, values.is_array() ? values : Json::array({values}));

  KilnContext* context = nullptr;
  const KilnStatus status = api_->create(&options, &context);
  context_ = {context, api_->destroy};
  check(status);
}

void Segmenter::check(KilnStatus status) const {
  if (status != KILN_OK) fail("{}", api_->last_error(context_.get()));
}

Labels Segmenter::run(Scan& scan, Progress progress) {
  int64_t axes = std::ssize(scan.spacing);
  const std::array<DLTensor, 2> inputs = {{
      {scan.values.get(), {kDLCPU, 0}, 4, {kDLFloat, 32, 1}, scan.shape.data()},
      {scan.spacing.data(), {kDLCPU, 0}, 1, {kDLFloat, 64, 1}, &axes},
  }};
  const auto report = [](const KilnProgress* state) {
    return (*static_cast<Progress*>(state->user))(state->fraction) ? 0 : 1;
  };
  const KilnRunOptions options{.size = sizeof(options), .user = &progress, .progress = report};
  DLTensor output{};
  check(api_->run(context_.get(), inputs.data(), &output, &options));
  return {static_cast<const std::byte*>(output.data) + output.byte_offset, output.dtype.bits / 8};
}

std::string Segmenter::measure(const Labels& labels, const Geometry& geometry) const {
  std::map<int64_t, int64_t> counts = countEach(labels, geometry.voxels());
  auto names = names_;
  if (names.empty()) {
    for (const auto& [value, count] : counts) names.push_back({std::to_string(value), {value}});
  }
  Json volumes = Json::object();
  for (const auto& [name, values] : names) {
    int64_t voxels = 0;
    for (const int64_t value : values) voxels += counts[value];
    volumes[name] = {{"labels", values},
                     {"voxels", voxels},
                     {"volume_ml", static_cast<double>(voxels) * geometry.voxelMillilitres}};
  }
  return volumes.dump(2) + "\n";
}

}  // namespace kiln::segment
