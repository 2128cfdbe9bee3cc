// A context: the memory and the scalars of one run at a time.
//
// context.cpp holds its life and its allocations, tensors.cpp checks and binds the caller's tensors, and
// interpreter.cpp walks the plan.
#pragma once

#include "lib/runtime/device.h"
#include "lib/runtime/payload.h"
#include "lib/runtime/shared_state.h"
#include "lib/runtime/weights.h"

namespace kiln::runtime {

/// No size is larger, so a sum of a few of them cannot overflow.
constexpr int64_t kMostBytes = int64_t{1} << 50;
/// What a cell holds after an overflow. It is an error only where it is used.
constexpr int64_t kOverflowed = INT64_MIN;

/// Device memory that belongs to the context.
struct Allocation {
  Memory memory;
  int64_t capacity = 0;
};

/// Where a storage lies in the current run.
struct Region {
  Memory memory;
  int64_t bytes = 0;
};

struct PortState {
  Allocation own;  ///< Stands in for a tensor that kernels cannot use where it lies, or that has no memory.
  char* hostView;  ///< A GPU's output on the host, for a caller who gave no memory.
  int64_t hostViewCapacity;
  int64_t* shape;
  int64_t bytes;
  int64_t roomyAxis, spare;  ///< The caller's tensor has that much room after it along that axis.
  bool isView;               ///< The caller gave no memory.
  bool inPlace;              ///< Kernels use the caller's memory.
};

struct Context;

/// Weights that the setup program has transformed, in the host's memory.
struct PreparedWeights {
  using Key = bool;  ///< Whether the weights that they came from went unchecked.
  bool open(Key, Error& error, Context* maker, int64_t size);
  ~PreparedWeights() { unmapMemory(start, bytes); }

  void* start = nullptr;
  int64_t bytes = 0;
};

struct Context {
  Error error;
  HeldWeights weights;
  Shared<PreparedWeights> prepared;
  Device* device = nullptr;
  bool isOpen = false, hasShapes = false, isObserved = false;

  Array<int64_t> frame;
  Array<Region> regions;
  Allocation arena;
  Array<Allocation> slots;
  Array<PortState> inputs, outputs;
  Array<int64_t> outputShapes;

  Array<int32_t> faults;
  Array<Memory> bufferArguments;
  Array<int64_t> scalarArguments;

  ~Context();
  const format::Header& plan() const { return device->plan(); }
  bool open(const KilnOptions& options);
  bool run(const DLTensor* inputTensors, DLTensor* outputTensors, const KilnRunOptions& options);
  /// Makes room for `bytes`, and keeps the first `keptBytes`.
  bool grow(Allocation& allocation, int64_t bytes, int64_t keptBytes = 0);
  bool reserve(int32_t storage, int64_t bytes, bool keep);
  /// Fails if a kernel has reported a fault.
  bool checkFaults();
  int64_t memoryBytes() const;
};

bool setShapes(Context& context, const DLTensor* inputs);
bool bindTensors(Context& context, const DLTensor* inputs, DLTensor* outputs);
bool deliverOutputs(Context& context, DLTensor* outputs);
bool isOnHost(const DLTensor& tensor);

bool interpret(Context& context, format::Table<format::Instruction> program, const KilnRunOptions& options);

}  // namespace kiln::runtime

struct KilnContext : kiln::runtime::Context {};
