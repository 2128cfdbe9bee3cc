// The caller's tensors: checks them, and decides whether kernels use them in place or through a copy.
#include "lib/runtime/context.h"

namespace kiln::runtime {
namespace {

constexpr int64_t kUnbound = -1;

Span<const int64_t> shapeOf(const DLTensor& tensor) { return {tensor.shape, tensor.ndim}; }
Memory memoryOf(const DLTensor& tensor) {
  return {reinterpret_cast<uintptr_t>(tensor.data), static_cast<int64_t>(tensor.byte_offset)};
}
void* hostAddressOf(const DLTensor& tensor) { return reinterpret_cast<void*>(memoryOf(tensor).address()); }
bool runsOnHost(const Context& context) { return context.device->identity().device_type == kDLCPU; }

/// Whether it is row-major, with room for `spare` more along `roomyAxis`.
bool hasStrides(const DLTensor& tensor, int64_t roomyAxis, int64_t spare) {
  int64_t dense = 1, wanted = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    const int64_t size = tensor.shape[axis];
    if (size != 1 && (tensor.strides != nullptr ? tensor.strides[axis] : dense) != wanted) return false;
    dense *= size;
    wanted *= size + (axis == roomyAxis ? spare : 0);
  }
  return true;
}

/// One input or output, and the checks whose messages name it.
struct Binding {
  Context& context;
  const char* role;
  const format::Port& port;
  PortState& state;

  template <typename... Values>
  bool refuse(const char* pattern, Values... values) const {
    context.error.refuse("{} '{}' ", role, textOf(port.name));
    context.error.message.format(pattern, values...);
    return false;
  }

  bool refuseShape(const DLTensor& tensor) const {
    refuse("has shape {}, but the model expects [", shapeOf(tensor));
    Message& message = context.error.message;
    for (const format::Dim& dim : view(port.dims)) {
      if (&dim != view(port.dims).items) message.append(", ");
      dim.name.count > 0 ? message.append(textOf(dim.name)) : message.append(dim.min);
    }
    message.append("]");
    return false;
  }

  bool checkRank(const DLTensor& tensor) const {
    if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) return refuse("has no shape");
    if (tensor.ndim == port.dims.count) return true;
    refuseShape(tensor);
    context.error.message.format(", which has {} axes and not {}", port.dims.count, tensor.ndim);
    return false;
  }

  bool measure(Span<const int64_t> shape) const {
    state.bytes = port.dtype.bits / 8;
    for (const int64_t size : shape) {
      if (size == kOverflowed) return refuse("would be too large");
      if (size < 0) return refuse("would have the shape {}; the inputs are too small", shape);
      if (size == 0) state.bytes = 0;
    }
    for (const int64_t size : shape) {
      if (__builtin_mul_overflow(state.bytes, size, &state.bytes) || state.bytes > kMostBytes) {
        return refuse("is too large, with the shape {}", shape);
      }
    }
    return true;
  }

  bool bindDims(const DLTensor& tensor) const {
    if (!checkRank(tensor)) return false;
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      const format::Dim& dim = view(port.dims)[axis];
      const int64_t size = tensor.shape[axis];
      int64_t& cell = context.frame[dim.cell];
      if (cell == kUnbound && size >= dim.min && size <= dim.max) cell = size;
      if (cell == size && size >= 0) continue;
      refuseShape(tensor);
      Message& message = context.error.message;
      if (dim.name.count == 0) {
        message.format(" where axis {} is {}", axis, dim.min);
      } else if (cell != kUnbound) {
        message.format(" where {} is already {}", textOf(dim.name), cell);
      } else {
        message.format(" where {} is from {} to {}", textOf(dim.name), dim.min, dim.max);
      }
      return false;
    }
    return measure(shapeOf(tensor));
  }

  /// Takes an output's shape from the frame.
  bool readDims(bool afterRun) const {
    for (int axis = 0; axis < port.dims.count; ++axis) {
      const format::Dim& dim = view(port.dims)[axis];
      state.shape[axis] = dim.dependsOnData != 0 && !afterRun ? kUnbound : context.frame[dim.cell];
    }
    return (port.dependsOnData != 0 && !afterRun) || measure({state.shape, port.dims.count});
  }

  bool checkDevice(const DLTensor& tensor) const {
    const DLDevice own = context.device->identity();
    const DLDevice given = tensor.device;
    if (isOnHost(tensor) || (given.device_type == kDLCUDAManaged && own.device_type == kDLCUDA)) return true;
    // An OpenCL buffer belongs to a context rather than to a device.
    if (given.device_type == own.device_type &&
        (given.device_id == own.device_id || own.device_type == kDLOpenCL))
      return true;
    return refuse("is on device {} of DLPack type {}, which this context cannot reach", given.device_id,
                  given.device_type);
  }

  bool checkStrides(const DLTensor& tensor) const {
    if (hasStrides(tensor, state.roomyAxis, state.spare)) return true;
    return refuse("has the strides {}; make it dense and row-major",
                  Span<const int64_t>{tensor.strides, tensor.ndim});
  }

  /// Checks all but the shape, and points the port's storage at the tensor if kernels can use it there.
  bool bindMemory(const DLTensor& tensor) const {
    if (memcmp(&tensor.dtype, &port.dtype, sizeof(DLDataType)) != 0) {
      return refuse("is {}, but the model expects {}", tensor.dtype, port.dtype);
    }
    state.inPlace = false;
    if (state.bytes == 0) return true;
    if (tensor.data == nullptr) return refuse("has no data");
    if (!checkDevice(tensor) || !checkStrides(tensor)) return false;
    const Memory memory = memoryOf(tensor);
    const uintptr_t start = tensor.device.device_type == kDLOpenCL ? memory.offset : memory.address();
    if (start % (port.dtype.bits / 8) != 0) return refuse("is not aligned to its elements");
    state.inPlace = runsOnHost(context) || (!isOnHost(tensor) && start % format::kAlignment == 0);
    if (state.inPlace) context.regions[port.storage] = {memory, state.bytes};
    return state.inPlace || state.spare == 0 ||
           refuse("has spare room, so it must be on the device and aligned to {} bytes", format::kAlignment);
  }

  /// Notes the room that an output's strides leave along the axis in which it grows, and counts it in its
  /// bytes.
  void findSpareRoom(const DLTensor& tensor) const {
    const int axis = port.continues.axis;
    if (axis < 0 || tensor.strides == nullptr || state.bytes == 0) return;
    int outer = axis - 1;
    while (outer >= 0 && state.shape[outer] == 1) --outer;
    int64_t step = port.dtype.bits / 8;
    for (int inner = axis + 1; inner < tensor.ndim; ++inner) step *= state.shape[inner];
    if (outer < 0 || tensor.strides[outer] <= 0 || tensor.strides[outer] > kMostBytes) return;
    const int64_t spare = tensor.strides[outer] * (port.dtype.bits / 8) / step - state.shape[axis];
    const int64_t gaps = state.bytes / step / state.shape[axis] - 1;
    if (spare <= 0 || spare > INT32_MAX || gaps > kMostBytes / (spare * step)) return;
    state.roomyAxis = axis;
    state.spare = spare;
    state.bytes += gaps * spare * step;
  }

  bool stageInput(const DLTensor& tensor) const {
    if (state.inPlace) return true;
    if (!context.grow(state.own, state.bytes)) return false;
    context.regions[port.storage] = {state.own.memory, state.bytes};
    if (state.bytes == 0) return true;
    return isOnHost(tensor) ? context.device->upload(state.own.memory, hostAddressOf(tensor), state.bytes)
                            : context.device->copy(state.own.memory, memoryOf(tensor), state.bytes);
  }

  bool wantsView(const DLTensor& tensor) const {
    return tensor.data == nullptr || tensor.data == state.hostView ||
           memoryOf(tensor).handle == state.own.memory.handle;
  }

  bool bindOutput(DLTensor& tensor) const {
    state.isView = wantsView(tensor);
    if (state.isView) {
      state.inPlace = false;
      tensor.data = nullptr;  // The run may move the view, and then fail.
      if (tensor.device.device_type == DLDeviceType{}) tensor.device = {kDLCPU, 0};
      return checkDevice(tensor);
    }
    if (port.dependsOnData != 0) return refuse("has a shape that depends on data; pass it with null data");
    const Span<const int64_t> shape{state.shape, port.dims.count};
    if (!checkRank(tensor)) return false;
    if (shape.count > 0 && memcmp(tensor.shape, shape.items, shape.count * sizeof(int64_t)) != 0) {
      return refuse("has shape {}, but these inputs give it {}", shapeOf(tensor), shape);
    }
    return bindMemory(tensor);
  }

  bool makeView(DLTensor& tensor) const {
    tensor = {.data = reinterpret_cast<void*>(state.own.memory.handle),
              .device = tensor.device,
              .ndim = static_cast<int32_t>(port.dims.count),
              .dtype = port.dtype,
              .shape = state.shape};
    if (runsOnHost(context) || !isOnHost(tensor)) return true;
    if (state.bytes >= state.hostViewCapacity) {
      unmapMemory(state.hostView, state.hostViewCapacity);
      const int64_t capacity = state.bytes + state.bytes / 8 + 1;
      state.hostView = static_cast<char*>(mapMemory(capacity));
      state.hostViewCapacity = state.hostView != nullptr ? capacity : 0;
    }
    tensor.data = state.hostView;
    return tensor.data != nullptr || context.error.outOfMemory();
  }

  bool deliver(DLTensor& tensor) const {
    if (port.dependsOnData != 0 && !readDims(true)) return false;
    if (state.isView && !makeView(tensor)) return false;
    if (state.inPlace || state.bytes == 0 || memoryOf(tensor).handle == state.own.memory.handle) return true;
    return isOnHost(tensor) ? context.device->download(hostAddressOf(tensor), state.own.memory, state.bytes)
                            : context.device->copy(memoryOf(tensor), state.own.memory, state.bytes);
  }
};

Binding input(Context& context, int64_t i) {
  return {context, "input", view(context.plan().inputs)[i], context.inputs[i]};
}
Binding output(Context& context, int64_t i) {
  return {context, "output", view(context.plan().outputs)[i], context.outputs[i]};
}

bool overlaps(const DLTensor& tensor, int64_t bytes, Region other) {
  const Memory memory = memoryOf(tensor);
  if (tensor.data == nullptr || bytes == 0 || other.bytes == 0) return false;
  if (tensor.device.device_type == kDLOpenCL && memory.handle != other.memory.handle) return false;
  return memory.address() < other.memory.address() + other.bytes &&
         other.memory.address() < memory.address() + bytes;
}

/// Sees whether an output that continues an input has room to grow, and whether that input lies at its start.
void findContinuation(Context& context, const DLTensor* inputs, const DLTensor& present, int64_t index) {
  const Binding self = output(context, index);
  const format::Continuation& link = self.port.continues;
  self.state.spare = 0;
  if (link.input < 0) return;
  PortState& pastState = context.inputs[link.input];
  const DLTensor& past = inputs[link.input];
  pastState.spare = context.frame[link.isKeptCell] = 0;
  if (!self.wantsView(present) && self.port.dependsOnData == 0 && present.ndim == self.port.dims.count) {
    self.findSpareRoom(present);
    const int64_t spare =
        link.axis < 0 ? 0 : self.state.shape[link.axis] + self.state.spare - past.shape[link.axis];
    if (pastState.bytes > 0 && past.data == present.data && past.byte_offset == present.byte_offset &&
        past.device.device_type == present.device.device_type && hasStrides(past, link.axis, spare)) {
      context.frame[link.isKeptCell] = 1;
      pastState.roomyAxis = link.axis;
      pastState.spare = hasStrides(past, link.axis, 0) ? 0 : spare;
    }
  }
  if (link.axis >= 0) context.frame[link.spareCell] = self.state.spare;
}

bool checkOverlap(Context& context, const DLTensor* inputs, const DLTensor* outputs, int64_t index) {
  const Binding self = output(context, index);
  const Region written = self.state.isView ? Region{self.state.own.memory, self.state.own.capacity}
                                           : Region{memoryOf(outputs[index]), self.state.bytes};
  for (int64_t i = 0; i < context.inputs.count; ++i) {
    const bool isKept = i == self.port.continues.input && context.frame[self.port.continues.isKeptCell] != 0;
    if (isKept || !overlaps(inputs[i], context.inputs[i].bytes, written)) continue;
    return self.refuse("overlaps input '{}'; give it memory of its own", textOf(input(context, i).port.name));
  }
  for (int64_t i = 0; i < context.outputs.count; ++i) {
    if (i == index || !overlaps(outputs[i], context.outputs[i].bytes, written)) continue;
    return self.refuse("overlaps output '{}'; give it memory of its own",
                       textOf(output(context, i).port.name));
  }
  return true;
}

}  // namespace

bool isOnHost(const DLTensor& tensor) {
  return tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDAHost;
}

bool setShapes(Context& context, const DLTensor* inputs) {
  context.hasShapes = false;
  if (inputs == nullptr && context.inputs.count > 0) return context.error.refuse("the inputs are null");
  for (const format::Port& port : view(context.plan().inputs)) {
    for (const format::Dim& dim : view(port.dims)) {
      if (dim.name.count > 0) context.frame[dim.cell] = kUnbound;
    }
  }
  for (int64_t i = 0; i < context.inputs.count; ++i) {
    if (!input(context, i).bindDims(inputs[i])) return false;
  }
  if (!interpret(context, context.plan().shapeProgram, {})) return false;
  for (int64_t i = 0; i < context.outputs.count; ++i) {
    if (!output(context, i).readDims(false)) return false;
  }
  return context.hasShapes = true;
}

bool bindTensors(Context& context, const DLTensor* inputs, DLTensor* outputs) {
  if (outputs == nullptr && context.outputs.count > 0) return context.error.refuse("the outputs are null");
  for (int64_t i = 0; i < context.outputs.count; ++i) findContinuation(context, inputs, outputs[i], i);
  for (int64_t i = 0; i < context.inputs.count; ++i) {
    if (!input(context, i).bindMemory(inputs[i])) return false;
  }
  for (int64_t i = 0; i < context.outputs.count; ++i) {
    if (!output(context, i).bindOutput(outputs[i])) return false;
  }
  for (int64_t i = 0; i < context.outputs.count; ++i) {
    if (!checkOverlap(context, inputs, outputs, i)) return false;
    // An output that is made in the context's own memory starts with nothing.
    const format::Continuation& link = output(context, i).port.continues;
    if (link.input >= 0 && !context.outputs[i].inPlace) context.frame[link.isKeptCell] = 0;
  }
  for (int64_t i = 0; i < context.inputs.count; ++i) {
    if (!input(context, i).stageInput(inputs[i])) return false;
  }
  return true;
}

bool deliverOutputs(Context& context, DLTensor* outputs) {
  for (int64_t i = 0; i < context.outputs.count; ++i) {
    if (!output(context, i).deliver(outputs[i])) return false;
  }
  return true;
}

}  // namespace kiln::runtime
