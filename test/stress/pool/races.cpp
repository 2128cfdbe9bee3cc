// The runtime's thread pool, built with ThreadSanitizer. Each launch reads what others wrote in the last.
#include "lib/runtime/thread_pool.h"

namespace {

constexpr int64_t kBlocks = 301;
constexpr int kThreads = 4;
constexpr int kLaunches = 2000;

int64_t cells[2][kBlocks];

void advance(const int64_t* args, int64_t block, void* scratch) {
  auto& own = *static_cast<int64_t*>(scratch);
  own = cells[args[0] % 2][(block * 7 + 1) % kBlocks];
  cells[1 - args[0] % 2][block] = own + 1;
}

}  // namespace

int main() {
  kiln::runtime::ThreadPool pool;
  if (!pool.configure(kThreads)) return 1;
  pool.ensureWorkers();
  int64_t scratch[kThreads];
  for (int64_t launch = 0; launch < kLaunches; ++launch)
    pool.run({advance, &launch, kBlocks, reinterpret_cast<char*>(scratch), sizeof(int64_t)});
  for (const int64_t cell : cells[kLaunches % 2]) {
    if (cell != kLaunches) return 1;
  }
  return 0;
}
