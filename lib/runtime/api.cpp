// The functions of include/kiln/module.h.
#include "lib/runtime/context.h"
#include "lib/runtime/cpu_features.h"

namespace kiln::runtime {
namespace {

/// Threads that race here all choose the same. If none suits the CPU, `create` says what the first lacks.
/// Among plans for GPUs, each device chooses.
void chooseVariant() {
  if (__atomic_load_n(&chosenVariant, __ATOMIC_RELAXED) != nullptr) return;
  const format::Header* best = &kiln_payload;
  for (const format::Header& variant : view(kiln_payload.laterVariants)) {
    if (variant.images.count == 0 && missingFeature(variant) == nullptr) best = &variant;
  }
  __atomic_store_n(&chosenVariant, best, __ATOMIC_RELAXED);
}

Span<const format::Port> portsOf(KilnDirection direction) {
  return view(direction == KILN_INPUT ? payload().inputs : payload().outputs);
}

/// A CUDA module's plan is not known before a context is, so this leaves room for any.
int32_t operationCount() {
  int64_t count = payload().operationCount;
  if (payload().images.count > 0)
    forEachVariant([&](const format::Header& variant) { count = max(count, variant.operationCount); });
  return static_cast<int32_t>(count);
}

bool isBelow(int64_t index, int64_t count) { return index >= 0 && index < count; }

/// The fields that both the caller and this module know; the others are zero.
template <typename Options>
Options withDefaults(const Options* given) {
  Options options{.size = sizeof(Options)};
  if (given != nullptr) memcpy(&options, given, min<size_t>(given->size, sizeof(Options)));
  return options;
}

template <typename Options>
bool hasSize(const Options* given, Error& error) {
  return given == nullptr || given->size >= sizeof(given->size) ||
         error.refuse("set the options' size field");
}

/// Runs `action` on a context that opened. One that did not keeps reporting why.
template <typename Action>
KilnStatus use(KilnContext* context, Action action) {
  if (context == nullptr) return KILN_INVALID_ARGUMENT;
  return context->isOpen && action() ? KILN_OK : context->error.status;
}

bool isIdle(Context& context) {
  return !context.isObserved || context.error.refuse("an observer cannot start another run of its context");
}

KilnStatus describePort(KilnDirection direction, int32_t index, KilnPort* result) {
  if (result == nullptr || !isBelow(index, portsOf(direction).count)) return KILN_INVALID_ARGUMENT;
  const format::Port& port = portsOf(direction)[index];
  *result = {.name = textOf(port.name),
             .name_length = static_cast<size_t>(port.name.count),
             .shape = view(port.shape).items,
             .ndim = static_cast<int32_t>(port.shape.count),
             .dtype = port.dtype,
             .depends_on_data = static_cast<int32_t>(port.dependsOnData)};
  return KILN_OK;
}

KilnStatus describeDim(KilnDirection direction, int32_t index, int32_t axis, KilnDim* result) {
  if (result == nullptr || !isBelow(index, portsOf(direction).count)) return KILN_INVALID_ARGUMENT;
  const Span<const format::Dim> dims = view(portsOf(direction)[index].dims);
  if (!isBelow(axis, dims.count)) return KILN_INVALID_ARGUMENT;
  *result = {textOf(dims[axis].name), dims[axis].min, dims[axis].typical, dims[axis].max};
  return KILN_OK;
}

KilnStatus createContext(const KilnOptions* options, KilnContext** result) {
  if (result == nullptr) return KILN_INVALID_ARGUMENT;
  KilnContext* context = *result = create<KilnContext>();
  if (context == nullptr) return KILN_OUT_OF_MEMORY;
  return hasSize(options, context->error) && context->open(withDefaults(options)) ? KILN_OK
                                                                                  : context->error.status;
}

const char* lastError(const KilnContext* context) {
  return context != nullptr ? context->error.message.text() : "there is no context";
}

KilnStatus setInputShapes(KilnContext* context, const DLTensor* inputs) {
  return use(context, [&] { return isIdle(*context) && setShapes(*context, inputs); });
}

KilnStatus outputShape(KilnContext* context, int32_t index, int64_t* shape) {
  return use(context, [&] {
    if (!isBelow(index, context->outputs.count)) return context->error.refuse("there is no output {}", index);
    if (!context->hasShapes) return context->error.refuse("set the inputs' shapes first");
    const int64_t rank = portsOf(KILN_OUTPUT)[index].dims.count;
    if (shape == nullptr && rank > 0) return context->error.refuse("there is no room for the shape");
    for (int64_t axis = 0; axis < rank; ++axis) shape[axis] = context->outputs[index].shape[axis];
    return true;
  });
}

KilnStatus run(KilnContext* context, const DLTensor* inputs, DLTensor* outputs,
               const KilnRunOptions* options) {
  return use(context, [&] {
    return isIdle(*context) && hasSize(options, context->error) &&
           context->run(inputs, outputs, withDefaults(options));
  });
}

int64_t memoryBytes(const KilnContext* context) {
  return context != nullptr && context->isOpen ? context->memoryBytes() : 0;
}

KilnStatus readStorage(KilnContext* context, int32_t storage, void* to, int64_t capacity, int64_t* bytes) {
  return use(context, [&] {
    if (!context->isObserved) return context->error.refuse("only an observer can read a storage");
    if (!isBelow(storage, context->regions.count))
      return context->error.refuse("there is no storage {}", storage);
    const Region region = context->regions[storage];
    const format::Storage& declared = view(context->plan().storages)[storage];
    if (declared.place == format::Place::Slot &&
        region.memory.handle != context->slots[declared.where].memory.handle) {
      return context->error.refuse("storage {} is not in use", storage);
    }
    if (bytes != nullptr) *bytes = region.bytes;
    const int64_t wanted = to != nullptr ? min(capacity, region.bytes) : 0;
    if (wanted <= 0) return true;
    return declared.place == format::Place::Texture
               ? context->device->downloadTexture(to, declared.where, declared.texelsInRow, wanted)
               : context->device->download(to, region.memory, wanted);
  });
}

const char* weightsPath(const KilnContext* context) {
  return context != nullptr && context->isOpen ? context->weights.path() : nullptr;
}

constexpr KilnApi kApi = {
    .size = sizeof(KilnApi),
    .metadata = [] { return textOf(payload().metadata); },
    .port_count = [](KilnDirection direction) { return static_cast<int32_t>(portsOf(direction).count); },
    .describe_port = describePort,
    .describe_dim = describeDim,
    .operation_count = operationCount,
    .create = createContext,
    .destroy = destroy<KilnContext>,
    .last_error = lastError,
    .set_shapes = setInputShapes,
    .output_shape = outputShape,
    .run = run,
    .memory_bytes = memoryBytes,
    .read_storage = readStorage,
    .weights_path = weightsPath,
};

}  // namespace
}  // namespace kiln::runtime

extern "C" __attribute__((visibility("default"))) const KilnApi* kiln_module_api(uint32_t abiVersion) {
  kiln::runtime::chooseVariant();
  return abiVersion == KILN_ABI_VERSION ? &kiln::runtime::kApi : nullptr;
}
