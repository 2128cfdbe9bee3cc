// An image is a tensor's memory order cut into texels of four elements, and then into rows. So whether a
// tensor can live in one shows in its kernels alone: each must move whole texels, and none may both read and
// write it. Any other tensor stays in a buffer, which every kernel can mix with images, so nothing is copied.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "backends/gpu/passes/passes.h"

namespace kiln::gpu {
namespace {

bool movesOneTexel(const Access& access) {
  return access.buffer->dtype == DType::F32 && access.lanes == kTexelLanes && access.isContiguous() &&
         access.mask->lanes == 1 && knownDivisor(access.offset) % kTexelLanes == 0;
}

bool suitsAnImage(const Function& kernel, const Buffer& buffer) {
  const bool isWritten = writesTo(kernel, buffer);
  bool suits = true;
  walk(kernel.body, [&](const Stmt& statement) {
    for (const Access& access : accessesOf(statement)) {
      if (access.buffer == buffer)
        suits &= movesOneTexel(access) && isWritten == std::holds_alternative<stmt::Store>(statement);
    }
  });
  return suits;
}

// With a row of the tensor in each row of the image, the texture cache holds a window's neighbours. A tensor
// of symbolic size gets room for its largest.
std::optional<ImageSize> fold(const Storage& storage, int64_t longestSide) {
  constexpr int64_t kAllocationOfEveryDevice = 128 << 20;
  const int64_t bytes = storage.bytes->range.max;
  if (storage.rowElements == 0 || bytes <= 0 || bytes > kAllocationOfEveryDevice) return std::nullopt;
  const int64_t texels = ceilDiv(bytes, kTexelLanes * sizeof(float)).value();
  for (const int64_t width : {storage.rowElements / kTexelLanes, std::min(texels, longestSide)}) {
    if (width < 1 || width > longestSide) continue;
    if (const int64_t height = ceilDiv(texels, width).value(); height <= longestSide)
      return ImageSize{width, height};
  }
  return std::nullopt;
}

Tensor texelsOf(const Tensor& weights, ImageSize size, DType dtype) {
  Tensor texels(dtype, {size.height, size.width, kTexelLanes});
  for (int64_t i = 0; i < weights.size(); ++i) texels.setDouble(i, weights.getDouble(i));
  return texels;
}

void keepUnsuitedInBuffers(Plan& plan) {
  walk(plan.steps, [&](const Step& step) {
    const auto keep = [&](const Address& address) { plan.storages[address.storage].image.reset(); };
    if (const auto* read = std::get_if<step::Read>(&step)) keep(read->from);
    if (const auto* copy = std::get_if<step::Copy>(&step)) keep(copy->from), keep(copy->to);
    const auto* launch = std::get_if<step::Launch>(&step);
    for (size_t i = 0; launch != nullptr && i < launch->buffers.size(); ++i) {
      const Address& address = launch->buffers[i];
      const Function& kernel = plan.functions[launch->function];
      const bool isAlone = std::ranges::count(launch->buffers, address.storage, &Address::storage) == 1;
      if (address.offset != 0 || !isAlone || !suitsAnImage(kernel, kernel.buffers[i])) keep(address);
    }
  });
}

/// Launches that shared a kernel may now disagree on which of its parameters are images.
class Specializer {
 public:
  explicit Specializer(Plan& plan) : plan_(plan), originals_(std::exchange(plan.functions, {})) {}

  void visit(Steps& steps) {
    for (Step& step : steps) {
      if (auto* launch = std::get_if<step::Launch>(&step)) visit(*launch);
      if (auto* loop = std::get_if<step::While>(&step)) visit(loop->body);
      if (auto* branch = std::get_if<step::If>(&step)) visit(branch->then), visit(branch->otherwise);
    }
  }

  std::set<int> users;  ///< The kernels that read or write an image.

 private:
  void visit(step::Launch& launch) {
    Ints widths;
    for (const Address& address : launch.buffers)
      widths.push_back(plan_.storages[address.storage].image.value_or(ImageSize{}).width);
    std::map<Ints, int>& variants = variantsOf_[launch.function];
    const auto [variant, isNew] = variants.try_emplace(widths, static_cast<int>(plan_.functions.size()));
    if (isNew) {
      Function& kernel = plan_.functions.emplace_back(originals_[launch.function]);
      kernel.imageWidths = widths;
      if (variants.size() > 1) kernel.name += fmt::format("_v{}", variants.size());
    }
    launch.function = variant->second;
    if (widths != Ints(widths.size(), 0)) users.insert(launch.kernel);
  }

  Plan& plan_;
  std::vector<Function> originals_;
  std::map<int, std::map<Ints, int>> variantsOf_;
};

}  // namespace

void assignImages(Plan& plan, const Target& target) {
  for (Storage& storage : plan.storages) storage.image = fold(storage, target.gpu.longestImageSide);
  keepUnsuitedInBuffers(plan);
  for (Storage& storage : plan.storages) {
    if (storage.image && storage.kind == Storage::Kind::Constant)
      storage.constant = texelsOf(storage.constant, *storage.image, imageType(target));
  }
  Specializer specializer(plan);
  specializer.visit(plan.steps);
  for (const int kernel : specializer.users) {
    plan.kernels[kernel].impl += ".texture";
    plan.kernels[kernel].isRounded |= imageType(target) != DType::F32;
  }
}

}  // namespace kiln::gpu
