#include "lib/module/module_info.h"

#include <nlohmann/json.hpp>

#include "lib/module/migrations.h"
#include "lib/module/module_file.h"
#include "lib/support/error.h"
#include "lib/support/protected_files.h"

namespace kiln {
namespace {

using Json = nlohmann::json;

DimInfo parseDim(const Json& dim) {
  if (dim.is_number()) return {"", dim, dim, dim};
  return {dim.at("name"), dim.at("min"), dim.at("typical"), dim.at("max")};
}

std::vector<PortInfo> parsePorts(const Json& ports) {
  std::vector<PortInfo> all;
  for (const Json& port : ports) {
    const std::optional<DType> dtype = parseDType(port.at("dtype").get<std::string>());
    if (!dtype) fail("the module's metadata names an unknown type; compile it again");
    PortInfo& info = all.emplace_back(PortInfo{port.at("name"), *dtype, {}, port.at("depends_on_data")});
    for (const Json& dim : port.at("shape")) info.dims.push_back(parseDim(dim));
  }
  return all;
}

ModuleInfo parseFields(const Json& root) {
  const Json& needs = root.at("requirements");
  const Json& memory = root.at("memory");
  ModuleInfo info{.kilnVersion = root.at("kiln_version"),
                  .target = root.at("target"),
                  .precision = root.at("precision"),
                  .triple = needs.at("triple"),
                  .os = needs.at("os"),
                  .cpuFeatures = needs.at("cpu_features"),
                  .libraries = needs.at("libraries"),
                  .inputs = parsePorts(root.at("inputs")),
                  .outputs = parsePorts(root.at("outputs")),
                  .weightBytes = memory.at("weight_bytes"),
                  .arenaBytes = memory.at("arena_bytes"),
                  .growingBuffers = memory.at("growing_buffers"),
                  .imageBytes = memory.at("image_bytes")};
  for (const Json& kernel : root.at("kernels")) {
    info.kernels.push_back({kernel.at("name"), kernel.at("impl"), kernel.at("config"), kernel.at("nodes"),
                            kernel.at("flops"), kernel.at("bytes"),
                            kernel.value("tasks", decltype(KernelInfo::tasks)()),
                            kernel.value("peak_flops", 0.0)});
  }
  for (const Json& option : root.at("options"))
    info.buildOptions.emplace_back(option.at("name"), option.at("value"));
  info.hasWeightsFile = needs.at("weights_file");
  info.cudaArchitectures = needs.at("cuda_architectures").get<std::vector<int>>();
  info.cudaDriver = needs.at("cuda_driver");
  info.weightsChecksum = root.at("weights_checksum");
  for (const Json& variant : root.at("variants")) info.variants.push_back(variant.at("target"));
  return info;
}

}  // namespace

ModuleInfo readModuleInfo(const std::string& path) {
  noteInput(path);
  return withContext(path, [&] { return parseModuleInfo(std::string(ModuleFile(path).metadata())); });
}

ModuleInfo parseModuleInfo(std::string json) {
  try {
    Json root = Json::parse(json);
    migrateMetadata(root);
    ModuleInfo info = parseFields(root);
    info.json = std::move(json);
    return info;
  } catch (const Json::exception&) {
    fail("the module's metadata is damaged; copy or compile it again");
  }
}

}  // namespace kiln
