// Collects the commands that stay on the GPU, and submits them to a stream together.
//
// A batch that comes a second time, equal in every address and size, becomes a CUDA graph, and from then on
// costs one call. So fixed shapes replay, while changing shapes and loops still just work. The graph is built
// node by node, since another thread that synchronises the device would break a stream capture.
#pragma once

#include "lib/runtime/cuda_gpu.h"
#include "lib/runtime/device.h"

namespace kiln::runtime::cuda {

class Queue {
 public:
  Queue(const Gpu& gpu, Error& error) : gpu_(gpu), error_(error) {}
  ~Queue();
  /// `stream` is the caller's, or null for one of the queue's own.
  bool open(Handle stream);

  Handle stream() const { return stream_; }
  bool ownsStream() const { return ownsStream_; }

  bool addLaunch(const KernelCall& call);
  bool addCopy(Address to, Address from, int64_t bytes) { return addWrite(kCopy, to, from, bytes); }
  bool addClear(Address to, int64_t bytes) { return addWrite(kClear, to, 0, bytes); }
  bool submit();
  /// Submits, and waits for the stream.
  bool wait();
  /// Runs a launch between two events, and waits. They go as one graph, so that the host's latency in
  /// launching does not lie between them.
  bool timeLaunch(const KernelCall& call, Handle start, Handle end);

 private:
  /// Commands, one after another: the kind (or a kernel's number), the count of operands, the operands.
  struct Batch {
    Array<int64_t> words;
    int64_t size = 0, commands = 0;
    Handle graph = nullptr;
  };
  enum Kind : int64_t { kCopy = -1, kClear = -2, kRecord = -3 };
  static constexpr int kRememberedBatches = 8;

  /// Returns where the operands go, or null.
  int64_t* append(int64_t kind, int64_t operands);
  bool addWrite(Kind kind, Address to, Address from, int64_t bytes);
  bool addRecord(Handle event);
  /// Valid until the next call.
  KernelNode describeLaunch(int64_t kernel, Span<int64_t> operands);
  bool issue(const Batch& batch);
  bool issueLaunch(int64_t kernel, Span<int64_t> operands);
  bool buildGraph(Batch& batch);
  /// Returns a CUresult.
  int addNode(Handle& node, Handle graph, Span<const Handle> after, int64_t kind, Span<int64_t> operands);
  bool submitPending();
  void rememberPending();

  const Gpu& gpu_;
  Error& error_;
  Handle stream_ = nullptr;
  bool ownsStream_ = false;
  Array<void*> parameters_;
  Batch pending_, remembered_[kRememberedBatches];
  int oldest_ = 0;
};

}  // namespace kiln::runtime::cuda
