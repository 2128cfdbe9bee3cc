#include "tools/cli/roofline.h"

#include <algorithm>
#include <chrono>

#include "lib/support/parallel.h"

namespace kiln::cli {
namespace {

// On either side of the last-level cache of most processors.
constexpr int64_t kCachedBytes = 8 << 20, kUncachedBytes = 256 << 20;
constexpr int64_t kSteps = 1 << 20;

// Returns how many operations it did. Twelve independent sums cover the latency of two multipliers.
template <int kBytes>
[[gnu::always_inline]] inline double multiplyAndAdd() {
  using Vector [[gnu::vector_size(kBytes)]] = float;
  constexpr int kSums = 12;
  volatile float hidden = 0.5;  // So that the compiler can neither work out the sums nor drop them.
  const float factor = hidden;
  Vector sums[kSums];
  for (Vector& sum : sums) sum = Vector{} + hidden;
  for (int64_t step = 0; step < kSteps; ++step) {
#pragma unroll
    for (Vector& sum : sums) sum = sum * factor + factor;
  }
  for (const Vector& sum : sums) hidden = __builtin_reduce_max(sum);
  return 2.0 * kSteps * kSums * kBytes / sizeof(float);
}

#ifdef __x86_64__
[[gnu::target("avx512f"), clang::min_vector_width(512)]] double withAvx512() { return multiplyAndAdd<64>(); }
[[gnu::target("avx2,fma")]] double withAvx2() { return multiplyAndAdd<32>(); }
#endif

double withWidestVectors() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return withAvx512();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return withAvx2();
#endif
  return multiplyAndAdd<16>();
}

// The best of a few trials, in which every thread runs `work`, which returns its amount.
double bestRate(int threads, const std::function<double(int64_t)>& work) {
  constexpr int kTrials = 5;
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::vector<double> amounts(threads);
    const auto start = std::chrono::steady_clock::now();
    parallelFor(threads, [&](int64_t thread) { amounts[thread] = work(thread); });
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, amounts[0] * threads / time.count());
  }
  return best;
}

double copyRate(int threads, int64_t bytes) {
  const int64_t share = bytes / 2 / threads, copies = kUncachedBytes / bytes;
  std::vector<char> data(bytes, 1);
  return bestRate(threads, [&](int64_t thread) {
    for (int64_t i = 0; i < copies; ++i)
      std::copy_n(&data[(2 * thread + i % 2) * share], share, &data[(2 * thread + 1 - i % 2) * share]);
    return 2 * static_cast<double>(share * copies);
  });
}

}  // namespace

Roofline Roofline::measure(int threads) {
  return {bestRate(threads, [](int64_t) { return withWidestVectors(); }), copyRate(threads, kUncachedBytes),
          copyRate(threads, kCachedBytes)};
}

double Roofline::leastMs(const KernelInfo& kernel) const {
  const double cached = std::min<double>(kernel.bytes, 2 * kCachedBytes);
  return std::max(kernel.peakFlops / flops, cached / cacheBytes + (kernel.bytes - cached) / memoryBytes) /
         1e6;
}

}  // namespace kiln::cli
