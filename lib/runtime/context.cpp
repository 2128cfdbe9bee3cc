#include "lib/runtime/context.h"

#include "lib/runtime/cpu_features.h"

namespace kiln::runtime {
namespace {

using format::Place;

bool checkProcessor(Error& error) {
  const char* missing = missingFeature(payload());
  return missing == nullptr ||
         error.fail(KILN_UNAVAILABLE,
                    "this CPU lacks {}, which the module needs; compile it with another --arch", missing);
}

bool allocateTables(Context& context) {
  const format::Header& plan = context.plan();
  int64_t outputDims = 0;
  for (const format::Port& port : view(plan.outputs)) outputDims += port.dims.count;
  if (!context.frame.allocate(plan.frame.count) || !context.regions.allocate(plan.storages.count) ||
      !context.slots.allocate(plan.slotCount) || !context.inputs.allocate(plan.inputs.count) ||
      !context.outputs.allocate(plan.outputs.count) || !context.outputShapes.allocate(outputDims) ||
      !context.faults.allocate(plan.faults.count) || !context.bufferArguments.allocate(plan.mostArguments) ||
      !context.scalarArguments.allocate(plan.mostArguments)) {
    return context.error.outOfMemory();
  }
  int64_t* shape = context.outputShapes.items;
  for (int64_t i = 0; i < plan.outputs.count; ++i) {
    context.outputs[i].shape = shape;
    shape += view(plan.outputs)[i].dims.count;
  }
  memcpy(context.frame.items, view(plan.frame).items, plan.frame.count * sizeof(int64_t));
  return true;
}

int64_t preparedBytes(const format::Header& plan) {
  int64_t bytes = 0;
  for (const format::Storage& storage : view(plan.storages))
    bytes = storage.place == Place::Prepared ? max(bytes, storage.where + storage.bytes) : bytes;
  return bytes;
}

void placeFixedStorages(Context& context, const void* prepared) {
  for (int64_t i = 0; i < context.regions.count; ++i) {
    const format::Storage& storage = view(context.plan().storages)[i];
    if (storage.place == Place::Texture)
      context.regions[i] = {context.device->texture(storage.where), storage.bytes};
    if (storage.place == Place::Weights) context.regions[i] = {context.device->weights(i), storage.bytes};
    if (storage.place == Place::Arena)
      context.regions[i] = {context.arena.memory + storage.where, storage.bytes};
    if (storage.place == Place::Prepared)
      context.regions[i] = {{reinterpret_cast<uintptr_t>(prepared), storage.where}, storage.bytes};
  }
}

bool setUp(Context& context, const void* prepared) {
  placeFixedStorages(context, prepared);
  if (context.plan().setupProgram.count == 0) return true;
  const bool ran = interpret(context, context.plan().setupProgram, {});
  return context.device->finish(true) && ran;
}

/// Only the first context runs a setup whose results can be shared.
bool setUpOrShare(Context& context, const KilnOptions& options) {
  const int64_t bytes = preparedBytes(context.plan());
  if (bytes == 0) return setUp(context, nullptr);
  if (!context.prepared.acquire(options.skip_checksums != 0, context.error, &context, bytes)) return false;
  placeFixedStorages(context, context.prepared->start);
  return true;
}

/// An observer must not reach memory that the last run has given back.
void forgetReservations(Context& context) {
  for (int64_t i = 0; i < context.regions.count; ++i) {
    const Place place = view(context.plan().storages)[i].place;
    if (place == Place::Slot || place == Place::Output) context.regions[i] = {};
  }
}

template <typename Visit>
void forEachAllocation(const Context& context, Visit visit) {
  visit(context.arena);
  for (const Allocation& slot : context.slots) visit(slot);
  for (const PortState& port : context.inputs) visit(port.own);
  for (const PortState& port : context.outputs) visit(port.own);
}

bool anyOnHost(const DLTensor* tensors, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if (isOnHost(tensors[i])) return true;
  }
  return false;
}

Memory faultWords(const Context& context) { return context.arena.memory + context.plan().faultsOffset; }

}  // namespace

bool PreparedWeights::open(Key, Error& error, Context* maker, int64_t size) {
  if ((start = mapMemory(size)) == nullptr) return error.outOfMemory();
  bytes = size;
  return setUp(*maker, start);
}

Context::~Context() {
  if (arena.capacity > 0 && device->enter()) {
    forEachAllocation(*this, [&](const Allocation& allocation) {
      if (allocation.capacity > 0) device->release(allocation.memory, allocation.capacity);
    });
    device->leave();
  }
  for (const PortState& port : outputs) unmapMemory(port.hostView, port.hostViewCapacity);
  if (device != nullptr) device->close();
}

bool Context::open(const KilnOptions& options) {
  if (!checkModule(options, error) || !checkProcessor(error) || !weights.open(options, error)) return false;
  if ((device = createDevice(error)) == nullptr) return error.outOfMemory();
  if (!device->open(options) || !allocateTables(*this) || !device->enter()) return false;
  frame[0] = device->threads();
  isOpen = grow(arena, plan().arenaBytes) && setUpOrShare(*this, options);
  device->leave();
  return isOpen;
}

bool Context::run(const DLTensor* inputTensors, DLTensor* outputTensors, const KilnRunOptions& options) {
  if (!weights.areUnchanged(error) || !setShapes(*this, inputTensors) || !device->enter()) return false;
  forgetReservations(*this);
  if (options.timings != nullptr) memset(options.timings, 0, plan().operationCount * sizeof(KilnTiming));
  const bool ran = bindTensors(*this, inputTensors, outputTensors) &&
                   (faults.count == 0 || device->clear(faultWords(*this), faults.count * sizeof(int32_t))) &&
                   interpret(*this, plan().runProgram, options) && checkFaults() &&
                   deliverOutputs(*this, outputTensors);
  const bool finished = device->finish(!ran || anyOnHost(inputTensors, inputs.count));
  device->leave();
  return ran && finished;
}

bool Context::grow(Allocation& allocation, int64_t bytes, int64_t keptBytes) {
  if (allocation.capacity > 0 && bytes <= allocation.capacity) return true;
  const Allocation old = allocation;
  if (keptBytes == 0 && old.capacity > 0) {  // Releasing first lowers the peak.
    device->release(old.memory, old.capacity);
    allocation = {};
  }
  // Headroom keeps a size that creeps up, such as a key-value cache's, from allocating in every run.
  const int64_t headroom = keptBytes > 0 ? old.capacity : old.capacity / 8;
  Allocation fresh{.capacity =
                       roundUp(max<int64_t>(max(bytes, old.capacity + headroom), 1), format::kAlignment)};
  if (!device->allocate(fresh.capacity, fresh.memory)) return false;
  allocation = fresh;
  if (keptBytes == 0) return true;
  const bool copied = device->copy(fresh.memory, old.memory, keptBytes);
  device->release(old.memory, old.capacity);
  return copied;
}

bool Context::reserve(int32_t storage, int64_t bytes, bool keep) {
  const format::Storage& declared = view(plan().storages)[storage];
  Region& region = regions[storage];
  const bool isOutput = declared.place == Place::Output;
  if (isOutput && outputs[declared.where].inPlace) {
    return bytes <= region.bytes || error.fail(KILN_INVALID_DATA, "an output outgrew its shape");
  }
  Allocation& allocation = isOutput ? outputs[declared.where].own : slots[declared.where];
  if (!grow(allocation, bytes, keep ? allocation.capacity : 0)) return false;
  region = {allocation.memory, bytes};
  return true;
}

bool Context::checkFaults() {
  if (faults.count == 0) return true;
  if (!device->download(faults.items, faultWords(*this), faults.count * sizeof(int32_t))) return false;
  for (int64_t i = 0; i < faults.count; ++i) {
    if (faults[i] != 0) return error.fail(KILN_INVALID_DATA, "{}", textOf(view(plan().faults)[i]));
  }
  return true;
}

int64_t Context::memoryBytes() const {
  int64_t bytes = device->scratchBytes();
  forEachAllocation(*this, [&](const Allocation& allocation) { bytes += allocation.capacity; });
  return bytes;
}

}  // namespace kiln::runtime
