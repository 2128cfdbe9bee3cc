#include "test/cuda_sim/block_runner.h"

#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <cstring>
#include <deque>
#include <vector>

#include "test/cuda_sim/memory.h"

namespace kiln::sim {
namespace {

constexpr size_t kStackBytes = 64 << 10, kCopyBytes = 16;

enum class State { AtExchange, AtBarrier, Done };

struct Stop {
  State state;
  int site;
  bool operator==(const Stop&) const = default;
};

struct Copy {
  void* to;
  const void* from;
  int group;
};

struct Fiber {
  GuardedMemory stack{kStackBytes, 16};
  jmp_buf resumption;
  bool isStarted = false;
  Stop stop{};
  std::vector<Copy> copies;
  int committed = 0;
};

/// Fibers outlive launches. Each runs the current kernel whenever it is resumed from its end.
struct Runner {
  std::deque<Fiber> fibers;
  jmp_buf scheduler;
  Fiber* current = nullptr;
  Thread thread{};
  Entry kernel{};
  void** parameters = nullptr;
  Offer offers[2][kWarpSize];
  int round = 0;
  unsigned launches = 0;
  const char* fault = nullptr;
} runner;

// swapcontext would make a system call at each switch, so ucontext only starts a fiber.
__attribute__((noinline)) void yield(State state, int site) {
  runner.current->stop = {state, site};
  if (_setjmp(runner.current->resumption) == 0) _longjmp(runner.scheduler, 1);
}

void fault(const char* reason) {
  runner.fault = reason;
  _longjmp(runner.scheduler, 1);
}

void fiberBody() {
  for (;;) {
    runner.kernel.run(runner.parameters, &runner.thread);
    if (!runner.current->copies.empty()) fault("a thread ends with copies on their way");
    yield(State::Done, 0);
  }
}

__attribute__((noinline)) void start(Fiber& fiber, unsigned number) {
  constexpr size_t kCacheLine = 64, kStaggers = 64;  // Keeps the stacks' tops out of one cache set.
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.data(), .ss_size = kStackBytes - number % kStaggers * kCacheLine};
  makecontext(&context, fiberBody, 0);
  fiber.isStarted = true;
  setcontext(&context);
}

__attribute__((noinline)) void resume(unsigned number) {
  runner.current = &runner.fibers[number];
  runner.thread.number = number;
  if (_setjmp(runner.scheduler) != 0) return;
  if (runner.current->isStarted) _longjmp(runner.current->resumption, 1);
  start(*runner.current, number);
}

const Offer* exchange(const Offer& mine, int site) {
  Offer* all = runner.offers[runner.round % 2];
  all[runner.thread.number % kWarpSize] = mine;
  yield(State::AtExchange, site);
  return all;
}

void startCopy(void* to, const void* from) {
  std::memset(to, 0xff, kCopyBytes);
  runner.current->copies.push_back({to, from, runner.current->committed});
}

void awaitCopies(int pending) {
  Fiber& fiber = *runner.current;
  std::erase_if(fiber.copies, [&](const Copy& copy) {
    if (copy.group >= fiber.committed - pending) return false;
    copy.from != nullptr ? std::memcpy(copy.to, copy.from, kCopyBytes) : std::memset(copy.to, 0, kCopyBytes);
    return true;
  });
}

unsigned inOrder(unsigned i, unsigned count, bool isReversed) { return isReversed ? count - 1 - i : i; }

/// Runs the threads from `first` until they are all done or at a barrier.
Stop runWarp(unsigned first, unsigned count, bool isReversed) {
  for (;; ++runner.round) {
    for (unsigned i = 0; i < count && runner.fault == nullptr; ++i)
      resume(first + inOrder(i, count, isReversed));
    const Stop stop = runner.fibers[first].stop;
    for (unsigned i = 0; i < count && runner.fault == nullptr; ++i) {
      if (runner.fibers[first + i].stop != stop)
        runner.fault = "the threads of a warp wait at different places";
    }
    if (runner.fault != nullptr || stop.state != State::AtExchange) return stop;
    if (count < kWarpSize) runner.fault = "a warp-wide operation lacks some of its lanes";
  }
}

void runBlock(unsigned threads, bool isReversed) {
  const unsigned warps = (threads + kWarpSize - 1) / kWarpSize;
  for (Stop stop{}; stop.state != State::Done && runner.fault == nullptr;) {
    for (unsigned i = 0; i < warps && runner.fault == nullptr; ++i) {
      const unsigned first = inOrder(i, warps, isReversed) * kWarpSize;
      const Stop own = runWarp(first, std::min<unsigned>(kWarpSize, threads - first), isReversed);
      if (i > 0 && own != stop && runner.fault == nullptr)
        runner.fault = "the warps of a block wait at different barriers";
      stop = own;
    }
  }
}

}  // namespace

std::string runGrid(const Entry& kernel, void** parameters, Grid grid) {
  const GuardedMemory shared(grid.sharedBytes, kCopyBytes);
  while (runner.fibers.size() < grid.threads) runner.fibers.emplace_back();
  runner.kernel = kernel;
  runner.parameters = parameters;
  runner.fault = nullptr;
  runner.thread = {.shared = shared.data(),
                   .barrier = [](int site) { yield(State::AtBarrier, site); },
                   .exchange = exchange,
                   .startCopy = startCopy,
                   .commitCopies = [] { ++runner.current->committed; },
                   .awaitCopies = awaitCopies,
                   .fault = fault};
  const bool isReversed = ++runner.launches % 2 == 0;
  for (unsigned i = 0; i < grid.blocks && runner.fault == nullptr; ++i) {
    runner.thread.block = inOrder(i, grid.blocks, isReversed);
    shared.poison();
    runBlock(grid.threads, isReversed != (i % 2 == 1));
  }
  if (runner.fault == nullptr) return "";
  runner.fibers.clear();  // Some are in the middle of the kernel.
  return runner.fault;
}

}  // namespace kiln::sim
