#include "test/cuda_sim/ptx/runner.h"

#include <algorithm>
#include <cfenv>

#include "lib/support/error.h"
#include "test/cuda_sim/ptx/warp.h"

namespace kiln::ptx {

void Warp::writeActiveLanes(int row, const Row& values) {
  Row merged = rows[row];
  for (int lane = 0; lane < kLanes; ++lane) merged[lane] = isActive(lane) ? values[lane] : merged[lane];
  rows[row] = merged;
}

namespace {

/// Lanes of a warp that are at the same instruction.
struct Path {
  const Instruction* at;
  uint32_t lanes;
  bool isWaiting = false;  ///< For the other lanes to come here.
};

class WarpRunner {
 public:
  WarpRunner(const Program& program, Warp warp, std::span<const uint64_t> parameters, Grid grid)
      : code_(program.code.data()),
        warp_(std::move(warp)),
        lanes_(kAllLanes >> (kLanes - std::min<uint32_t>(grid.threads - warp_.firstThread, kLanes))) {
    warp_.rows.resize(program.rows);
    for (Row& row : warp_.rows) row.fill(0xffffffff);
    for (int lane = 0; lane < kLanes; ++lane) warp_.rows[kThreadRow][lane] = warp_.firstThread + lane;
    warp_.rows[kThreadCountRow].fill(grid.threads);
    warp_.rows[kBlockCountRow].fill(grid.blocks);
    for (size_t i = 0; i < parameters.size(); ++i) fill(kFirstParameterRow + 2 * i, parameters[i]);
    for (const auto& [row, bits] : program.constants) fill(row, bits);
    warp_.local.resize(program.localBytes * kLanes);
  }

  void startBlock(uint32_t block) {
    warp_.rows[kBlockRow].fill(block);
    std::ranges::fill(warp_.local, 0xff);
    paths_ = {{code_, lanes_}};
  }

  /// Returns the barrier or the exit that all lanes have come to.
  const Instruction& runToBarrier() {
    const Instruction* at = nullptr;
    try {
      for (;;) {
        const auto [path, meeting] = takeEarliestPath();
        at = path.at;
        runStraight(at, meeting, path.lanes);
        if (at == meeting) {
          add({at, path.lanes});
        } else if (at->flow == Flow::Branch) {
          const uint32_t taken = guarded(*at, path.lanes);
          add({code_ + at->offset, taken});
          add({at + 1, path.lanes & ~taken});
        } else if (path.lanes != lanes_) {
          add({at, path.lanes, true});
        } else {
          if (at->flow == Flow::WholeWarp) fail("a warp-wide operation lacks some of its lanes");
          if (at->flow == Flow::Exit && !warp_.copies.empty()) fail("a thread ends with copies on their way");
          add({at + 1, lanes_});
          return *at;
        }
      }
    } catch (const UserError& error) {
      fail("at line {} of the PTX, {}", at->line, error.what());
    }
  }

 private:
  void fill(size_t row, uint64_t bits) {
    for (int lane = 0; lane < kLanes; ++lane) setValue(&warp_.rows[row], lane, bits);
  }

  /// Keeps the paths in order, and joins those that meet.
  void add(Path path) {
    if (path.lanes == 0) return;
    const auto place = std::ranges::lower_bound(paths_, path.at, {}, &Path::at);
    if (place == paths_.end() || place->at != path.at) {
      paths_.insert(place, path);
    } else {
      *place = {path.at, path.lanes | place->lanes};
    }
  }

  /// And the place where it would meet the next one.
  std::pair<Path, const Instruction*> takeEarliestPath() {
    auto place = std::ranges::find(paths_, false, &Path::isWaiting);
    if (place == paths_.end()) fail("the threads of a warp wait at different places");
    const Path path = *place;
    place = paths_.erase(place);
    return {path, place != paths_.end() ? place->at : nullptr};
  }

  uint32_t guarded(const Instruction& instruction, uint32_t lanes) const {
    if (!instruction.isGuarded) return lanes;
    uint32_t holds = 0;
    for (int lane = 0; lane < kLanes; ++lane) holds |= (warp_.rows[instruction.guard][lane] & 1) << lane;
    return lanes & (instruction.isGuardNegated ? ~holds : holds);
  }

  void runStraight(const Instruction*& at, const Instruction* end, uint32_t lanes) {
    const Flow lastRunnable = lanes == kAllLanes ? Flow::WholeWarp : Flow::Next;
    for (; at != end && at->flow <= lastRunnable; ++at) {
      warp_.active = guarded(*at, lanes);
      if (at->rounding != 0) std::fesetround(at->rounding);
      at->run(warp_, *at);
      if (at->rounding != 0) std::fesetround(FE_TONEAREST);
    }
  }

  const Instruction* code_;
  Warp warp_;
  uint32_t lanes_;
  std::vector<Path> paths_;
};

void runBlock(std::vector<WarpRunner>& warps, SharedMemory& shared, bool isReversed) {
  for (;; shared.passBarrier()) {
    const Instruction* stop = nullptr;
    for (size_t i = 0; i < warps.size(); ++i) {
      const Instruction& own = warps[isReversed ? warps.size() - 1 - i : i].runToBarrier();
      if (stop != nullptr && stop != &own) fail("the warps of a block wait at different barriers");
      stop = &own;
    }
    if (stop->flow == Flow::Exit) return;
  }
}

}  // namespace

void runGrid(const Program& program, std::span<const uint64_t> parameters, Grid grid,
             const GlobalMemory& memory, Traffic* traffic) {
  static bool isReversed = true;
  isReversed = !isReversed;
  SharedMemory shared(grid.sharedBytes);
  std::vector<WarpRunner> warps;
  for (uint32_t first = 0; first < grid.threads; first += kLanes)
    warps.emplace_back(program, Warp{memory, shared, traffic, first}, parameters, grid);
  for (uint32_t i = 0; i < grid.blocks; ++i) {
    shared.startBlock();
    for (WarpRunner& warp : warps) warp.startBlock(isReversed ? grid.blocks - 1 - i : i);
    runBlock(warps, shared, isReversed != (i % 2 == 1));
  }
}

}  // namespace kiln::ptx
