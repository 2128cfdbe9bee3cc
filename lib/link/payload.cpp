#include "lib/link/payload.h"

#include <algorithm>

#include "lib/link/program.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

using format::Place;
static_assert(format::kAlignment == kStorageAlignment);

format::ImageFormat formatOf(const DeviceImage& image) {
  switch (image.format) {
    case DeviceImage::Format::Cubin: return format::ImageFormat::Cubin;
    case DeviceImage::Format::Ptx: return format::ImageFormat::Ptx;
    default: return format::ImageFormat::OpenClSource;
  }
}

struct PayloadEncoder {
  const Plan& plan;
  const Weights& weights;
  TableWriter& tables;
  ProgramEncoder program{plan, tables};
  ShapeKnowledge shapes{plan};

  /// The fault words follow the plan's arena.
  int64_t preparedBytesBefore(size_t index) const {
    int64_t bytes = 0;
    for (const Storage& storage : std::span(plan.storages).first(index))
      bytes += storage.kind == Storage::Kind::Prepared ? alignStorage(storage.bytes.value()) : 0;
    return bytes;
  }
  int64_t faultsOffset() const { return alignStorage(plan.arenaBytes); }
  int64_t faultsBytes() const { return std::ssize(plan.faults) * int64_t{sizeof(int32_t)}; }

  format::Table<format::Text> addTexts(const std::vector<std::string>& texts) {
    std::vector<format::Text> added;
    for (const std::string& text : texts) added.push_back(tables.addText(text));
    return tables.add(added);
  }

  format::Port encodePort(const Endpoint& port) {
    std::vector<int64_t> shape;
    std::vector<format::Dim> dims;
    for (const Expr dim : port.shape) {
      const auto [name, min, typical, max] = describeDim(dim);
      shape.push_back(dim.asInt().value_or(-1));
      dims.push_back(
          {tables.addText(name), min, typical, max, program.cellOf(dim), shapes.dependsOnData(dim)});
    }
    return {tables.addText(port.name),
            tables.add(shape),
            tables.add(dims),
            dlpackType(port.dtype),
            port.storage,
            shapes.dependsOnData(port.shape),
            encodeContinuation(port.continues)};
  }

  format::Continuation encodeContinuation(const std::optional<Continuation>& given) {
    if (!given) return {};
    return {given->input, given->axis, program.cellOf(given->spare), program.cellOf(given->isKept)};
  }

  format::Table<format::Port> addPorts(const std::vector<Endpoint>& ports, Storage::Kind kind) {
    std::vector<format::Port> encoded;
    for (const Endpoint& port : ports) {
      KILN_CHECK(plan.storages.at(port.storage).kind == kind);
      encoded.push_back(encodePort(port));
    }
    return tables.add(encoded);
  }

  static format::Storage placeAtPort(Place place, const std::vector<Endpoint>& ports, int storage) {
    KILN_CHECK(std::ranges::count(ports, storage, &Endpoint::storage) == 1);
    return {place, std::ranges::find(ports, storage, &Endpoint::storage) - ports.begin(), 0};
  }

  format::Storage encodeStorage(int index) const {
    const Storage& storage = plan.storages[index];
    if (const std::optional<ImageSize> image = storage.image) {
      const int64_t bytes = image->width * image->height * kTexelLanes * int64_t{sizeof(float)};
      return {Place::Texture, storage.imageSlot, bytes, image->width};
    }
    switch (storage.kind) {
      case Storage::Kind::Input: return placeAtPort(Place::Input, plan.inputs, index);
      case Storage::Kind::Output: return placeAtPort(Place::Output, plan.outputs, index);
      case Storage::Kind::Faults: return {Place::Arena, faultsOffset(), faultsBytes()};
      case Storage::Kind::Prepared:
        return {Place::Prepared, preparedBytesBefore(index), storage.bytes.value()};
      case Storage::Kind::Constant:
        return {Place::Weights, weights.offsetOf(storage.constant), storage.constant.byteSize()};
      default:
        if (storage.slot) return {Place::Slot, *storage.slot, 0};
        // A temporary that no step uses has no place.
        return {Place::Arena, storage.arenaOffset.value_or(0),
                storage.arenaOffset ? storage.bytes.value() : 0};
    }
  }

  format::Table<format::Storage> addStorages() {
    std::vector<format::Storage> encoded;
    for (int i = 0; i < std::ssize(plan.storages); ++i) encoded.push_back(encodeStorage(i));
    return tables.add(encoded);
  }

  format::Table<format::Texture> addTextures(const Target& target) {
    std::vector<format::Texture> encoded;
    for (const ImageSize& image : plan.images)
      encoded.push_back({image.width, image.height, bytesOf(imageType(target))});
    for (const Storage& storage : plan.storages) {
      if (storage.image && storage.kind == Storage::Kind::Constant)
        encoded[storage.imageSlot].contents = weights.offsetOf(storage.constant);
    }
    return tables.add(encoded);
  }

  format::Table<format::Kernel> addKernels(const Target& target, const FunctionPositions& functions) {
    std::vector<format::Kernel> encoded;
    for (const Function& kernel : plan.functions) {
      const bool isLinked = target.device == Device::Cpu;
      if (isLinked && !functions.contains(kernel.name)) bug("no object defines the kernel {}", kernel.name);
      encoded.push_back({tables.addText(kernel.name), isLinked ? functions.at(kernel.name) : 0,
                         kernel.threadsPerBlock, kernel.flushesDenormals});
    }
    return tables.add(encoded);
  }

  format::Table<format::Image> addImages(const DeviceCode& code) {
    std::vector<format::Image> encoded;
    for (const DeviceImage& image : code) {
      if (image.format == DeviceImage::Format::Object) continue;
      encoded.push_back({tables.addText(image.bytes), tables.add(image.kernels), formatOf(image),
                         static_cast<int16_t>(image.architecture), static_cast<int16_t>(image.oldestDriver)});
    }
    return tables.add(encoded);
  }

  int64_t mostSharedBytes() const {
    int64_t most = 0;
    for (const Function& kernel : plan.functions) most = std::max(most, sharedMemoryOf(kernel).bytes.value());
    return most;
  }

  format::Header encode(const DeviceCode& code, const Target& target, const FunctionPositions& functions,
                        const std::string& metadata) {
    format::Header header{.metadata = tables.addText(metadata),
                          .cpuFeatures = addTexts(target.cpu.features),
                          .inputs = addPorts(plan.inputs, Storage::Kind::Input),
                          .outputs = addPorts(plan.outputs, Storage::Kind::Output),
                          .storages = addStorages(),
                          .textures = addTextures(target),
                          .kernels = addKernels(target, functions),
                          .images = addImages(code),
                          .faults = addTexts(plan.faults),
                          .faultsOffset = faultsOffset(),
                          .arenaBytes = faultsOffset() + faultsBytes(),
                          .slotCount = plan.slotCount,
                          .operationCount = std::ssize(plan.kernels)};
    if (target.device == Device::Cuda) header.mostSharedBytes = mostSharedBytes();
    program.encode(header);
    return header;
  }
};

}  // namespace

std::string encodeTables(const std::vector<ModuleVariant>& variants, const Weights& weights,
                         const Library& library, const std::vector<std::string>& metadata,
                         int64_t weightsOffsetInFile) {
  const ObjectFile linked(library.bytes);
  TableWriter tables;
  std::vector<format::Header> headers;
  for (const auto& [plan, code, target] : variants) {
    headers.push_back(PayloadEncoder{plan, weights, tables}.encode(code, target, library.functions,
                                                                   metadata[headers.size()]));
  }
  format::Header first = headers[0];
  first.laterVariants = tables.add(std::vector(headers.begin() + 1, headers.end()));
  first.weightsFingerprint = tables.addText(weights.fingerprint());
  first.weightsOffsetInFile = weightsOffsetInFile;
  first.codeSections = tables.add(linked.codeSections());
  return std::move(tables).finish(first, weights.bytes(),
                                  {.code = linked.codeChecksum(), .weights = weights.checksum()});
}

}  // namespace kiln
