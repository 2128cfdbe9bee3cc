// The runtime's thread pool, built with ThreadSanitizer. Each launch reads what others wrote in the last.
#include "lib/runtime/thread_pool.h"

namespace {

using kiln::runtime::ThreadPool;

constexpr int64_t kBlocks = 301;
constexpr int kThreads = 4;
constexpr int kRuns = 100, kLaunchesInRun = 20;

using Cells = int64_t[2][kBlocks];

void advance(const int64_t* args, int64_t block, void* scratch) {
  Cells& cells = *reinterpret_cast<Cells*>(args[1]);
  auto& own = *static_cast<int64_t*>(scratch);
  own = cells[args[0] % 2][(block * 7 + 1) % kBlocks];
  cells[1 - args[0] % 2][block] = own + 1;
}

bool countsRight(ThreadPool& pool) {
  Cells cells{};
  int64_t scratch[kThreads], args[] = {0, reinterpret_cast<int64_t>(&cells)};
  for (int run = 0; run < kRuns; ++run) {
    ThreadPool::Lane& lane = *pool.enter();
    for (int i = 0; i < kLaunchesInRun; ++i, ++args[0])
      pool.run(lane, {advance, args, kBlocks, reinterpret_cast<char*>(scratch), sizeof(int64_t)});
    pool.leave(lane);
  }
  int64_t right = 0;
  for (const int64_t cell : cells[args[0] % 2]) right += cell == args[0] ? 1 : 0;
  return right == kBlocks;
}

}  // namespace

int main() {
  ThreadPool pool;
  if (!pool.configure(kThreads) || !countsRight(pool)) return 1;
  struct Caller {
    ThreadPool& pool;
    uintptr_t thread = 0;
    bool isRight = false;
  } callers[] = {{pool}, {pool}, {pool}};
  const auto call = [](void* self) -> void* {
    auto& caller = *static_cast<Caller*>(self);
    caller.isRight = countsRight(caller.pool);
    return nullptr;
  };
  for (Caller& caller : callers) {
    if (!kiln::runtime::startThread(caller.thread, 0, call, &caller)) return 1;
  }
  int failures = 0;
  for (const Caller& caller : callers) {
    kiln::runtime::joinThread(caller.thread);
    failures += caller.isRight ? 0 : 1;
  }
  return failures;
}
