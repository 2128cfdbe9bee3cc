#include "lib/estimate/counted_work.h"

#include <algorithm>
#include <set>
#include <unordered_set>
#include <utility>

namespace kiln {
namespace {

class Counter {
 public:
  explicit Counter(const Function& function)
      : threads_({function.thread}), warps_((function.threadsPerBlock + kWarpSize - 1) / kWarpSize) {
    add(function.body, {1, static_cast<double>(warps_)}, false);
  }

  CountedWork counted;

 private:
  /// How often a statement runs, one time after another, and in how many warps.
  struct Runs {
    double times, warps;
    double all() const { return times * warps; }
  };

  // Loads that follow each other wait together, until a barrier or the end of a trip.
  void add(const Block& block, Runs runs, bool isInLoop) {
    if (runs.warps == 0) return;
    std::unordered_set<Expr> outer = computed_;
    double& waits = isInLoop ? counted.work.pipelinedWaits : counted.work.waits;
    bool isWaiting = false;
    for (const Stmt& statement : block) {
      for (const Expr operand : operandsOf(statement)) addArithmetic(operand, runs.all());
      for (const Access& access : accessesOf(statement)) addAccess(access, runs);
      noteBindings(statement);
      statement.match(
          [&](const stmt::For& s) {
            const auto trips = static_cast<double>(std::max<int64_t>(typicalValue(s.end - s.begin), 1));
            add(s.body, {runs.times * trips, runs.warps}, true);
          },
          [&](const stmt::While& s) { add(s.body, runs, true); },
          [&](const stmt::If& s) {
            const double share = shareOfWarps(s.condition);
            add(s.then, {runs.times, runs.warps * share}, isInLoop);
            add(s.otherwise, {runs.times, runs.warps * (1 - share)}, isInLoop);
          },
          [&](const stmt::Load& s) {
            if (s.from.buffer->scope == Scope::Global && !std::exchange(isWaiting, true)) waits += runs.times;
          },
          [&](const stmt::Barrier&) { isWaiting = false; },
          [&](const stmt::Intrinsic& s) {
            counted.work.instructions += runs.all();
            if (s.name.starts_with("mma_")) counted.work.matrixProducts += runs.all();
            if (s.name.starts_with("dot_")) counted.work.fmas += 2 * runs.all();
            if (s.name.starts_with("await_")) waits += runs.times / 2;
          },
          [](const auto&) {});
    }
    computed_ = std::move(outer);
  }

  void noteBindings(const Stmt& statement) {
    const auto* let = std::get_if<stmt::Let>(&statement);
    const auto* intrinsic = std::get_if<stmt::Intrinsic>(&statement);
    const auto isThread = [&](Expr variable) { return threads_.contains(variable); };
    if (intrinsic != nullptr && intrinsic->name == "read_thread") {
      threads_.insert(intrinsic->results[0]);
    } else if (let != nullptr ? isOpaque(let->value) || std::ranges::any_of(variablesOf(let->value), isThread)
                              : !std::holds_alternative<stmt::For>(statement)) {
      for (const Expr bound : bindingsOf(statement)) opaque_.insert(bound);
    }
  }

  /// The compiler hoists or folds most arithmetic on indices, so only that on values counts.
  void addArithmetic(Expr e, double times) {
    if (e->args.empty() || e->dtype == DType::Index || !computed_.insert(e).second) return;
    for (const Expr arg : e->args) addArithmetic(arg, times);
    if (e->op == Op::Pack || e->op == Op::Extract || e->op == Op::Bitcast || e->dtype == DType::Bool) return;
    counted.work.instructions += times * e->lanes * instructionsOf(e->op);
    if (e->op == Op::Fma) counted.work.fmas += times * e->lanes;
  }

  void addAccess(const Access& access, Runs runs) {
    if (access.buffer->scope == Scope::Private) return;
    const bool isGlobal = access.buffer->scope == Scope::Global;
    const double bytes = access.lanes * bytesOf(access.buffer->dtype),
                 moved = bytes * distinctOffsets(access.offset);
    counted.work.instructions += runs.all() * (isGlobal ? 2 : 1);  // With an address or a mask.
    counted.work.sharedBytes += runs.all() * std::max(moved, bytes * kWarpSize / 2);
    if (!isGlobal) return;
    counted.accessedBytes[access.buffer] += runs.times * static_cast<double>(warps_ * kWarpSize) * bytes;
    counted.requestedBytes[access.buffer] += runs.all() * moved;
  }

  bool isOpaque(Expr e) const {
    return e->lanes > 1 || (e->dtype != DType::Index && e->dtype != DType::Bool) || opaque_.contains(e) ||
           std::ranges::any_of(e->args, [&](Expr arg) { return isOpaque(arg); });
  }

  /// So far through every loop and through the grid, from 0 to 1.
  int64_t valueIn(int64_t thread, Expr e, double progress = 0.5) const {
    return evaluate(e, [&](Expr variable) {
      if (threads_.contains(variable)) return thread;
      if (!variable->bound.defined()) return variable->typical;
      return static_cast<int64_t>(progress * static_cast<double>(typicalValue(variable->bound)));
    });
  }

  /// Among the first warp's threads. Those that read the same word share it.
  double distinctOffsets(Expr offset) const {
    if (isOpaque(offset)) return kWarpSize;
    std::set<int64_t> offsets;
    for (int64_t lane = 0; lane < kWarpSize; ++lane) offsets.insert(valueIn(lane, offset));
    return static_cast<double>(offsets.size());
  }

  double shareOfWarps(Expr condition) const {
    if (isOpaque(condition)) return 1;
    constexpr int64_t kSamples = 16;
    int64_t taken = 0;
    for (int64_t i = 0; i < kSamples; ++i) {
      for (int64_t warp = 0; warp < warps_; ++warp)
        taken += valueIn(warp * kWarpSize, condition, (static_cast<double>(i) + 0.5) / kSamples);
    }
    return static_cast<double>(taken) / static_cast<double>(kSamples * warps_);
  }

  std::unordered_set<Expr> threads_;  ///< The variables that hold the thread's number.
  std::unordered_set<Expr> opaque_;   ///< The others that may differ from thread to thread.
  std::unordered_set<Expr> computed_;
  int64_t warps_;
};

}  // namespace

CountedWork countWork(const Function& function) { return std::move(Counter(function).counted); }

}  // namespace kiln
