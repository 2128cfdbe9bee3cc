// The plan: everything that a module's host side does, from checking shapes to launching kernels.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "lib/ir/loop.h"
#include "lib/support/tensor.h"
#include "lib/target/target.h"

namespace kiln {

constexpr int kTexelLanes = 4;
/// Of each of a texel's lanes.
inline DType imageType(const Target& target) {
  return target.precision == Precision::Fp16 ? DType::F16 : DType::F32;
}

/// The 16-bit type that --precision allows for tensors and operands, if any.
inline std::optional<DType> halfType(const Target& target) {
  if (target.precision == Precision::Fp16) return DType::F16;
  return target.precision == Precision::Bf16 ? std::optional(DType::BF16) : std::nullopt;
}

/// In RGBA texels.
struct ImageSize {
  int64_t width = 0, height = 0;
};

/// A piece of memory on the target's device.
struct Storage {
  enum class Kind : uint8_t {
    Input,
    Output,
    Constant,
    Temporary,
    Prepared,  ///< The setup writes it, and the steps only read it. All contexts of a module share it.
    Faults,    ///< One int32 for each of Plan::faults, zero when a run starts.
  };
  Kind kind;
  std::string name;
  Expr bytes;
  Tensor constant;

  /// The memory planner gives a temporary of constant size a place in the arena, and any other one a slot:
  /// an allocation that grows on demand and is shared by temporaries that are never live together.
  std::optional<int64_t> arenaOffset;
  std::optional<int> slot;

  /// A temporary may instead be the top left corner of one of Plan::images. A constant may fill one, and then
  /// `constant` holds its texels.
  std::optional<ImageSize> image;
  int imageSlot = 0;
  int64_t rowElements = 0;  ///< What a row of that image should hold; 0 for what must stay out of images.
};

/// Inputs and outputs are aligned to their element on a CPU. All other storage is aligned to this.
constexpr int kStorageAlignment = 256;

struct Address {
  int storage;
  Expr offset = 0;  ///< In bytes.
};

struct Step;
using Steps = std::vector<Step>;

namespace step {

/// Fails the run unless `condition` holds. Each "{}" in the message stands for the next of `values`.
struct Guard {
  Expr condition;
  std::string message;
  Exprs values;
};
/// Gives an Output, or a Temporary in a slot, room for its `bytes` as the symbols stand now. Comes before the
/// first use of every such storage. With `keep`, the contents survive, and growth is geometric.
struct Reserve {
  int storage;
  bool keep = false;
};
/// Runs `blocks` blocks of a function, which may be none.
struct Launch {
  int function;  ///< Into Plan::functions.
  std::vector<Address> buffers;
  Exprs scalars;
  Expr blocks;
  Expr sharedBytes = 0;  ///< For the function's Shared buffers: a CPU thread's scratch, aligned to 64 bytes.
  int kernel = 0;        ///< Into Plan::kernels.
};
/// The two ranges do not overlap.
struct Copy {
  Address to, from;
  Expr bytes;
};
/// Sets a symbol to an I64 or Bool element that a kernel wrote. Faults are reported first.
struct Read {
  Expr symbol;
  Address from;
  DType dtype;
};
/// Sets a symbol, whose greatest value is one less than a power of two, to random bits.
struct Draw {
  Expr symbol;
};
/// Sets the symbols all at once.
struct Assign {
  Exprs symbols, values;
};
struct If {
  Expr condition;
  Steps then, otherwise;
};
struct While {
  Expr condition;
  Steps body;
  bool isOneKernel = false;  ///< Its results are whole only after the last trip.
  /// For a loop that reports its progress to the caller, who may stop it: how many trips it will take.
  std::optional<Expr> trips;
};

}  // namespace step

struct Step : std::variant<step::Guard, step::Reserve, step::Launch, step::Copy, step::Read, step::Draw,
                           step::Assign, step::If, step::While> {
  using variant::variant;
};

/// What users see of a kernel: one fused group of the graph, which may take several launches.
struct KernelSummary {
  std::string name;
  std::string impl;                ///< Such as "cpu.conv.winograd.f4x4x4".
  std::string config;              ///< Its knobs, as "name=value,name=value".
  std::vector<std::string> nodes;  ///< The ONNX nodes that it computes.
  double flops = 0;                ///< Of the direct algorithm, at typical sizes.
  double peakFlops = 0;            ///< The f32 operations that its multiplications take as long as.
  double bytes = 0;                ///< Of its operands and results, at typical sizes.
  bool flushesDenormals = false;   ///< Whether it may take them for zero.
  bool isRounded = false;          ///< Whether its operands or tensors have only the bits of --precision.
};

/// How an output may take over an input that it only adds to. The runtime sets both symbols from the caller's
/// tensors.
struct Continuation {
  int input;
  int axis;     ///< Along which the output is longer; -1 where it has the input's shape.
  Expr spare;   ///< The room after it along that axis.
  Expr isKept;  ///< 1 if the input lies at the output's start already, and so is not copied.
};

/// A model's input or output: row-major, and dense but for a continuation's spare room.
struct Endpoint {
  std::string name;
  DType dtype;
  /// An input's dims are constants or bare symbols, which the first input that has them binds; the runtime
  /// checks their ranges and that all uses agree. An output's dims are read after the last step.
  Exprs shape;
  int storage;
  std::optional<Continuation> continues;
};

/// Expressions in a plan are Index or Bool, built from Add, Mul, Div, Mod, Min, Max, Eq, Lt, Le, Not, And, Or
/// and Select. Their variables are input dims, `threadCount()`, those of continuations, and symbols that a
/// Read, a Draw or an Assign sets.
struct Plan {
  std::vector<Endpoint> inputs, outputs;
  std::vector<Storage> storages;
  std::vector<Function> functions;
  std::vector<KernelSummary> kernels;
  /// What it means when a kernel sets word i of the Faults storage, such as an index out of range.
  std::vector<std::string> faults;
  /// Launches on constants alone, run once when a context is created. What they leave lasts as long as it
  /// does.
  Steps setup;
  Steps steps;
  int64_t arenaBytes = 0;
  int slotCount = 0;
  std::vector<ImageSize> images;
};

/// The symbol for the number of CPU threads that a context runs on.
Expr threadCount();

/// The target's precision if any kernel takes up that offer, and otherwise fp32. It decides the error that
/// `verify` and `tune` allow.
Precision precisionUsedBy(const Plan& plan, const Target& target);

/// Calls `visit` on every step, a step before those nested in it.
void walk(const Steps& steps, const std::function<void(const Step&)>& visit);

std::string toString(const Plan& plan);

/// Throws an InternalError unless every symbol is set and every storage reserved before its use.
void verify(const Plan& plan);

}  // namespace kiln
