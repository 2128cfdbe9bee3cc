#include "lib/runtime/cuda_queue.h"

#include "lib/runtime/payload.h"

namespace kiln::runtime::cuda {

Queue::~Queue() {
  for (const Batch& batch : remembered_) {
    if (batch.graph != nullptr) gpu_.cuGraphExecDestroy(batch.graph);
  }
  if (ownsStream_) gpu_.cuStreamDestroy(stream_);
}

bool Queue::open(Handle stream) {
  stream_ = stream;
  // A blocking stream waits for the default one, where a caller who names none has made its tensors.
  if (stream == nullptr &&
      !(ownsStream_ = gpu_.check(gpu_.cuStreamCreate(&stream_, 0), "create a stream", error_)))
    return false;
  return parameters_.allocate(gpu_.plan().mostArguments) || error_.outOfMemory();
}

int64_t* Queue::append(int64_t kind, int64_t operands) {
  const int64_t size = pending_.size + 2 + operands;
  if (size > pending_.words.count) {
    Array<int64_t> larger;
    if (!larger.allocate(2 * size)) return nullptr;
    if (pending_.size > 0) memcpy(larger.items, pending_.words.items, pending_.size * sizeof(int64_t));
    pending_.words.swap(larger);
  }
  int64_t* command = &pending_.words[pending_.size];
  command[0] = kind;
  command[1] = operands;
  pending_.size = size;
  ++pending_.commands;
  return command + 2;
}

bool Queue::addLaunch(const KernelCall& call) {
  constexpr int64_t kLongestBatch = 4096;  // Bounds the memory of a long loop.
  if (call.blocks > INT32_MAX)
    return error_.refuse("these inputs need {} blocks, more than a CUDA grid has", call.blocks);
  int64_t* next = append(call.kernel, 2 + call.buffers.count + call.scalars.count);
  if (next == nullptr) return error_.outOfMemory();
  *next++ = call.blocks;
  *next++ = call.sharedBytes;
  for (const Memory buffer : call.buffers) *next++ = static_cast<int64_t>(buffer.address());
  for (const int64_t scalar : call.scalars) *next++ = scalar;
  return pending_.commands < kLongestBatch || submit();
}

bool Queue::addWrite(Kind kind, Address to, Address from, int64_t bytes) {
  int64_t* operands = append(kind, 3);
  if (operands == nullptr) return error_.outOfMemory();
  operands[0] = static_cast<int64_t>(to);
  operands[1] = static_cast<int64_t>(from);
  operands[2] = bytes;
  return true;
}

bool Queue::addRecord(Handle event) {
  int64_t* operands = append(kRecord, 1);
  if (operands == nullptr) return error_.outOfMemory();
  operands[0] = reinterpret_cast<int64_t>(event);
  return true;
}

KernelNode Queue::describeLaunch(int64_t kernel, Span<int64_t> operands) {
  for (int64_t i = 2; i < operands.count; ++i) parameters_[i - 2] = &operands[i];
  return {.function = gpu_.kernel(kernel),
          .grid = {static_cast<unsigned>(operands[0]), 1, 1},
          .block = {static_cast<unsigned>(view(gpu_.plan().kernels)[kernel].threadsPerBlock), 1, 1},
          .sharedBytes = static_cast<unsigned>(operands[1]),
          .parameters = parameters_.items};
}

bool Queue::issueLaunch(int64_t kernel, Span<int64_t> operands) {
  const KernelNode launch = describeLaunch(kernel, operands);
  if (gpu_.check(gpu_.cuLaunchKernel(launch.function, launch.grid[0], 1, 1, launch.block[0], 1, 1,
                                     launch.sharedBytes, stream_, launch.parameters, nullptr),
                 "launch a kernel", error_))
    return true;
  error_.message.format(", at {}", textOf(view(gpu_.plan().kernels)[kernel].name));
  return false;
}

bool Queue::issue(const Batch& batch) {
  for (int64_t at = 0; at < batch.size; at += 2 + batch.words[at + 1]) {
    const int64_t kind = batch.words[at];
    const Span<int64_t> operands{&batch.words[at + 2], batch.words[at + 1]};
    if (kind >= 0) {
      if (!issueLaunch(kind, operands)) return false;
      continue;
    }
    const int result = kind == kCopy ? gpu_.cuMemcpyDtoDAsync(operands[0], operands[1], operands[2], stream_)
                                     : gpu_.cuMemsetD8Async(operands[0], 0, operands[2], stream_);
    if (!gpu_.check(result, "write GPU memory", error_)) return false;
  }
  return true;
}

int Queue::addNode(Handle& node, Handle graph, Span<const Handle> after, int64_t kind,
                   Span<int64_t> operands) {
  if (kind >= 0) {
    const KernelNode launch = describeLaunch(kind, operands);
    return gpu_.cuGraphAddKernelNode(&node, graph, after.items, after.count, &launch);
  }
  if (kind == kRecord)
    return gpu_.cuGraphAddEventRecordNode(&node, graph, after.items, after.count,
                                          reinterpret_cast<Handle>(operands[0]));
  const auto to = static_cast<Address>(operands[0]), from = static_cast<Address>(operands[1]);
  const auto bytes = static_cast<size_t>(operands[2]);
  if (kind == kClear) {
    const ClearNode clear{.to = to, .elementBytes = 1, .width = bytes, .height = 1};
    return gpu_.cuGraphAddMemsetNode(&node, graph, after.items, after.count, &clear, gpu_.context());
  }
  const CopyNode copy{{.memoryType = kDeviceMemory, .device = from},
                      {.memoryType = kDeviceMemory, .device = to},
                      bytes,
                      1,
                      1};
  return gpu_.cuGraphAddMemcpyNode(&node, graph, after.items, after.count, &copy, gpu_.context());
}

bool Queue::buildGraph(Batch& batch) {
  Handle graph = nullptr, last = nullptr;
  int result = gpu_.cuGraphCreate(&graph, 0);
  for (int64_t at = 0; result == 0 && at < batch.size; at += 2 + batch.words[at + 1]) {
    const Handle before = last;
    const Span<const Handle> after =
        before == nullptr ? Span<const Handle>{} : Span<const Handle>{&before, 1};
    result = addNode(last, graph, after, batch.words[at], {&batch.words[at + 2], batch.words[at + 1]});
  }
  if (result == 0) result = gpu_.cuGraphInstantiateWithFlags(&batch.graph, graph, 0);
  if (graph != nullptr) gpu_.cuGraphDestroy(graph);
  return gpu_.check(result, "build a graph", error_);
}

void Queue::rememberPending() {
  Batch& batch = remembered_[oldest_];
  oldest_ = (oldest_ + 1) % kRememberedBatches;
  if (batch.graph != nullptr) gpu_.cuGraphExecDestroy(batch.graph);
  batch.graph = nullptr;
  if (batch.words.count < pending_.size && !batch.words.allocate(pending_.size)) {
    batch.size = 0;
    return;
  }
  batch.size = pending_.size;
  memcpy(batch.words.items, pending_.words.items, pending_.size * sizeof(int64_t));
}

bool Queue::submitPending() {
  int isCapturing = 0;  // The caller may be making a graph of its own.
  if (!ownsStream_) gpu_.cuStreamIsCapturing(stream_, &isCapturing);
  if (pending_.commands == 1 || isCapturing != 0) return issue(pending_);
  for (Batch& batch : remembered_) {
    if (batch.size != pending_.size ||
        memcmp(batch.words.items, pending_.words.items, batch.size * sizeof(int64_t)) != 0)
      continue;
    return (batch.graph != nullptr || buildGraph(batch)) &&
           gpu_.check(gpu_.cuGraphLaunch(batch.graph, stream_), "launch a graph", error_);
  }
  rememberPending();
  return issue(pending_);
}

bool Queue::submit() {
  const bool isSubmitted = pending_.commands == 0 || submitPending();
  pending_.size = pending_.commands = 0;
  return isSubmitted;
}

bool Queue::wait() {
  const bool isSubmitted = submit();
  const int result = gpu_.cuStreamSynchronize(stream_);
  return isSubmitted && gpu_.check(result, "finish the GPU's work", error_);
}

bool Queue::timeLaunch(const KernelCall& call, Handle start, Handle end) {
  const bool isBuilt =
      submit() && addRecord(start) && addLaunch(call) && addRecord(end) && buildGraph(pending_);
  pending_.size = pending_.commands = 0;
  if (!isBuilt) return false;
  const bool isDone =
      gpu_.check(gpu_.cuGraphLaunch(pending_.graph, stream_), "launch a graph", error_) && wait();
  gpu_.cuGraphExecDestroy(pending_.graph);
  return isDone;
}

}  // namespace kiln::runtime::cuda
