#include "lib/link/metadata.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <set>

#include "lib/estimate/launch_estimates.h"
#include "lib/link/endpoints.h"
#include "lib/link/firmware_library.h"
#include "lib/link/linker.h"
#include "lib/runtime/format.h"

namespace kiln {
namespace {

using Json = nlohmann::ordered_json;

Json describePorts(const std::vector<Endpoint>& ports, const ShapeKnowledge& shapes) {
  Json all = Json::array();
  for (const Endpoint& port : ports) {
    Json shape = Json::array();
    for (const Expr dim : port.shape) {
      const auto [name, min, typical, max] = describeDim(dim);
      shape.push_back(name.empty() ? Json(min)
                                   : Json{{"name", name}, {"min", min}, {"typical", typical}, {"max", max}});
    }
    all.push_back({{"name", port.name},
                   {"dtype", nameOf(port.dtype)},
                   {"shape", shape},
                   {"depends_on_data", shapes.dependsOnData(port.shape)}});
    if (port.continues)
      all.back()["continues"] = {{"input", port.continues->input}, {"axis", port.continues->axis}};
  }
  return all;
}

Json describeKernels(const Plan& plan, const Target& target) {
  Json all = Json::array();
  for (const KernelSummary& operation : plan.kernels) {
    all.push_back({{"name", operation.name},
                   {"impl", operation.impl},
                   {"config", operation.config},
                   {"nodes", operation.nodes},
                   {"flops", operation.flops},
                   {"peak_flops", operation.peakFlops},
                   {"bytes", operation.bytes}});
  }
  walk(plan.steps, [&](const Step& step) {
    const auto* launch = std::get_if<step::Launch>(&step);
    if (launch == nullptr || target.device != Device::Cpu) return;
    for (const int threads : {16, 64})
      all[launch->kernel]["tasks"][std::to_string(threads)].push_back(
          typicalValue(substitute(launch->blocks, {{threadCount(), threads}})));
  });
  return all;
}

int64_t activationImageBytes(const Plan& plan, const Target& target) {
  std::vector<ImageSize> images = plan.images;
  for (const Storage& storage : plan.storages) {
    if (storage.image && storage.kind == Storage::Kind::Constant) images[storage.imageSlot] = {};
  }
  int64_t texels = 0;
  for (const ImageSize image : images) texels += image.width * image.height;
  return texels * kTexelLanes * bytesOf(imageType(target));
}

/// Those of one variant, but with the architectures of all.
Json describeRequirements(const std::vector<ModuleVariant>& variants, const Target& target,
                          const ModuleOptions& options) {
  std::set<int> architectures;
  int oldestDriver = 0;
  for (const ModuleVariant& variant : variants) {
    for (const DeviceImage& image : variant.code) {
      if (image.format != DeviceImage::Format::Cubin) continue;
      architectures.insert(image.architecture);
      oldestDriver = image.oldestDriver;
    }
  }
  std::vector<std::string> libraries;
  if (!target.cpu.isBareMetal()) libraries = linkerFor(target).neededLibraries(target);
  return {{"os", nameOf(target.cpu.os)},
          {"triple", target.cpu.triple()},
          {"cpu_features", target.cpu.features},
          {"cuda_architectures", architectures},
          {"cuda_driver", oldestDriver},
          {"libraries", libraries},
          {"weights_file", options.separateWeights}};
}

void addLaunches(Json& metadata, const ModuleVariant& variant) {
  const GpuCard card = cardToEstimate(variant.target.gpu, variant.code);
  metadata["estimated_for"] = card.name;
  for (Json& kernel : metadata["kernels"]) kernel["launches"] = Json::array();
  for (const LaunchEstimate& launch : estimateLaunches(variant.plan, variant.code, card)) {
    metadata["kernels"][launch.kernel]["launches"].push_back(
        {{"name", launch.name},
         {"rounds", launch.rounds},
         {"blocks", launch.blocks},
         {"threads", launch.threads},
         {"registers", launch.resources.registers},
         {"spilled_bytes", launch.resources.spilledBytes},
         {"shared_bytes", launch.sharedBytes},
         {"occupancy", launch.occupancy},
         {"bytes", launch.bytes},
         {"estimated_us", launch.seconds * 1e6},
         {"leaves_card_idle", launch.leavesCardIdle}});
  }
}

Json listVariants(const std::vector<ModuleVariant>& variants) {
  Json all = Json::array();
  for (const auto& [plan, code, target] : variants) {
    all.push_back(
        {{"target", target.key()}, {"cpu_features", target.cpu.features}, {"arena_bytes", plan.arenaBytes}});
  }
  return all;
}

Json describeVariant(const ModuleVariant& variant, const std::vector<ModuleVariant>& variants,
                     const ModuleOptions& options, int64_t weightBytes) {
  const auto& [plan, code, target] = variant;
  const ShapeKnowledge shapes(plan);
  Json buildOptions = Json::array();
  for (const auto& [name, value] : options.buildOptions)
    buildOptions.push_back({{"name", name}, {"value", value}});
  return {{"format_version", format::kVersion},
          {"abi_version", KILN_ABI_VERSION},
          {"kiln_version", KILN_VERSION},
          {"name", options.name},
          {"target", target.key()},
          {"precision", nameOf(target.precision)},
          {"requirements", describeRequirements(variants, target, options)},
          {"inputs", describePorts(plan.inputs, shapes)},
          {"outputs", describePorts(plan.outputs, shapes)},
          {"memory",
           {{"weight_bytes", weightBytes},
            {"arena_bytes", plan.arenaBytes},
            {"growing_buffers", plan.slotCount},
            {"images", plan.images.size()},
            {"image_bytes", activationImageBytes(plan, target)}}},
          {"kernels", describeKernels(plan, target)},
          {"options", buildOptions}};
}

}  // namespace

std::vector<std::string> describeVariants(const std::vector<ModuleVariant>& variants,
                                          const ModuleOptions& options, const Weights& weights) {
  std::vector<std::string> all;
  for (const ModuleVariant& variant : variants) {
    Json metadata = describeVariant(variant, variants, options, weights.bytes());
    metadata["weights_checksum"] = fmt::format("{:016x}", weights.checksum());
    metadata["variants"] = listVariants(variants);
    if (variant.target.device != Device::Cpu) addLaunches(metadata, variant);
    if (variant.target.cpu.isBareMetal()) {
      const FirmwareNeeds needs(variant);
      metadata["memory"].update(
          {{"flash_bytes", needs.flash}, {"ram_bytes", needs.ram()}, {"arena_bytes", needs.arena}});
    }
    // A name need not be UTF-8. The C interface has its exact bytes.
    all.push_back(metadata.dump(2, ' ', false, Json::error_handler_t::replace));
  }
  return all;
}

}  // namespace kiln
