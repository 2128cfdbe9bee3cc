// Walks one of the payload's programs.
#include "lib/runtime/context.h"

namespace kiln::runtime {
namespace {

using format::Instruction;
using format::Opcode;

int64_t floorDiv(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }

int64_t calculate(Opcode opcode, int64_t a, int64_t b) {
  if (opcode == Opcode::And && (a == 0 || b == 0)) return 0;
  if (opcode == Opcode::Or && (a == 1 || b == 1)) return 1;
  if (a == kOverflowed || b == kOverflowed) return kOverflowed;
  int64_t result = 0;
  switch (opcode) {
    case Opcode::Add: return __builtin_add_overflow(a, b, &result) ? kOverflowed : result;
    case Opcode::Sub: return __builtin_sub_overflow(a, b, &result) ? kOverflowed : result;
    case Opcode::Mul: return __builtin_mul_overflow(a, b, &result) ? kOverflowed : result;
    case Opcode::Div: return b == 0 ? 0 : floorDiv(a, b);
    case Opcode::Mod: return b == 0 ? 0 : a % b + (floorDiv(a, b) < a / b ? b : 0);
    case Opcode::Min: return min(a, b);
    case Opcode::Max: return max(a, b);
    case Opcode::Eq: return a == b ? 1 : 0;
    case Opcode::Lt: return a < b ? 1 : 0;
    case Opcode::Le: return a <= b ? 1 : 0;
    default: return a;  // And of two ones, or Or of two zeros.
  }
}

class Interpreter {
 public:
  Interpreter(Context& context, const KilnRunOptions& options)
      : context_(context),
        frame_(context.frame.items),
        options_(options),
        progress_(options, context.error),
        start_(options.timings != nullptr ? nanoseconds() : 0) {}

  bool run(Span<const Instruction> program) {
    while (next_ < program.count) {
      if (!execute(program[next_++])) return false;
    }
    return true;
  }

 private:
  bool execute(const Instruction& instruction) {
    const auto [opcode, a, b, c, d] = instruction;
    switch (opcode) {
      case Opcode::Select:
        frame_[a] = frame_[b] == kOverflowed ? kOverflowed : frame_[frame_[b] != 0 ? c : d];
        break;
      case Opcode::Move: frame_[a] = frame_[b]; break;
      case Opcode::Jump: next_ = a; return progress_.goesOn(0);
      case Opcode::JumpUnless:
        if (frame_[b] == 0) next_ = a;
        return isExact(b);
      case Opcode::Guard: return isExact(b) && (frame_[b] != 0 || report(view(context_.plan().guards)[a]));
      case Opcode::Reserve: return isSize(b) && context_.reserve(a, frame_[b], c != 0);
      case Opcode::Launch: return launch(view(context_.plan().launches)[a]);
      case Opcode::Copy: return isSize(c) && (frame_[c] == 0 || copy(a, b, frame_[c]));
      case Opcode::Read: return read(frame_[a], b, c);
      case Opcode::Draw: frame_[a] = static_cast<int64_t>(randomBits()) & frame_[b]; break;
      case Opcode::EndOperation: return options_.observer == nullptr || observe(a);
      case Opcode::ExpectWork: progress_.expect(frame_[a]); break;
      case Opcode::EndTrip:
        progress_.repeat(a);
        // A GPU's queue would otherwise take the whole run at once, and leave nothing to report or to stop.
        return options_.progress == nullptr || context_.device->finish(true);
      case Opcode::EndTrips: progress_.repeat(-a); break;
      default: frame_[a] = calculate(opcode, frame_[b], frame_[c]);
    }
    return true;
  }

  /// Until a value has been read from a tensor, only the inputs' shapes can be to blame.
  KilnStatus blame() const { return hasReadData_ ? KILN_INVALID_DATA : KILN_INVALID_ARGUMENT; }

  bool isExact(int32_t cell) {
    return frame_[cell] != kOverflowed ||
           context_.error.fail(blame(), "a size overflows 64 bits with these inputs");
  }

  bool isSize(int32_t cell) {
    if (!isExact(cell)) return false;
    return (frame_[cell] >= 0 && frame_[cell] <= kMostBytes) ||
           context_.error.fail(blame(), "these inputs lead to the impossible size {}", frame_[cell]);
  }

  bool report(const format::Guard& guard) {
    context_.error.fail(blame(), "");
    Message& message = context_.error.message;
    const char* rest = textOf(guard.message);
    for (const int32_t cell : view(guard.valueCells)) {
      rest = message.appendUpToBlank(rest);
      message.append(frame_[cell]);
    }
    message.append(rest);
    return false;
  }

  bool locate(format::Address address, Memory& memory) {
    if (!isExact(address.offsetCell)) return false;
    memory = context_.regions[address.storage].memory + frame_[address.offsetCell];
    return true;
  }

  bool copy(int32_t toAddress, int32_t fromAddress, int64_t bytes) {
    const Span<const format::Address> addresses = view(context_.plan().addresses);
    Memory to, from;
    return locate(addresses[toAddress], to) && locate(addresses[fromAddress], from) &&
           context_.device->copy(to, from, bytes);
  }

  bool read(int64_t& cell, int32_t address, int64_t bytes) {
    hasReadData_ = true;
    Memory from;
    int64_t value = 0;
    if (!context_.checkFaults() || !locate(view(context_.plan().addresses)[address], from) ||
        !context_.device->download(&value, from, bytes)) {
      return false;
    }
    cell = bytes == 1 ? (value != 0 ? 1 : 0) : max(value, kOverflowed + 1);
    return true;
  }

  bool launch(const format::Launch& step) {
    if (!isExact(step.blocksCell)) return false;
    if (frame_[step.blocksCell] <= 0) return true;
    if (!isSize(step.blocksCell) || !isSize(step.sharedBytesCell)) return false;
    const KernelCall call{step.kernel,
                          {context_.bufferArguments.items, step.buffers.count},
                          {context_.scalarArguments.items, step.scalarCells.count},
                          frame_[step.blocksCell],
                          frame_[step.sharedBytesCell],
                          &progress_};
    for (int64_t i = 0; i < call.buffers.count; ++i) {
      if (!locate(view(step.buffers)[i], call.buffers[i])) return false;
    }
    for (int64_t i = 0; i < call.scalars.count; ++i) {
      const int32_t cell = view(step.scalarCells)[i];
      if (!isExact(cell)) return false;
      call.scalars[i] = frame_[cell];
    }
    progress_.enter(step.operation, step.workBefore, step.workAfter);
    const bool launched = options_.timings == nullptr ? context_.device->launch(call, nullptr)
                                                      : launchTimed(call, options_.timings[step.operation]);
    return launched && progress_.goesOn(1);
  }

  bool launchTimed(const KernelCall& call, KilnTiming& timing) {
    if (timing.launches++ == 0) timing.start_ns = nanoseconds() - start_;
    int64_t elapsedNs = 0;
    if (!context_.device->launch(call, &elapsedNs)) return false;
    timing.duration_ns += elapsedNs;
    return true;
  }

  bool observe(int32_t operation) {
    context_.isObserved = true;
    const int verdict = options_.observer(options_.user, static_cast<KilnContext*>(&context_), operation);
    context_.isObserved = false;
    return verdict == 0 || context_.error.fail(KILN_STOPPED, "the observer stopped the run");
  }

  Context& context_;
  int64_t* frame_;
  const KilnRunOptions& options_;
  Progress progress_;
  int64_t start_;
  int64_t next_ = 0;
  bool hasReadData_ = false;
};

}  // namespace

bool interpret(Context& context, format::Table<Instruction> program, const KilnRunOptions& options) {
  return Interpreter(context, options).run(view(program));
}

}  // namespace kiln::runtime
