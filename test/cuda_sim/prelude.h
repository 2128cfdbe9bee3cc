// Stands in for backends/cuda/prelude.cpp when kernels are compiled for the host. The warp-wide operations
// follow the fragment layouts in the PTX manual. It includes no library header, which keeps compiles short.
#pragma once

#include "thread.h"

#define KILN_SIMULATED

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f16 = u16;
using bf16 = u16;
using f32 = float;
using f64 = double;

static const kiln::sim::Thread* self;

#define KERNEL(threads) static void
#define DEVICE static inline
#define BLOCK (self->block)
#define THREAD (self->number)
#define BARRIER() self->barrier(__LINE__)
#define GLOBAL(type, address) (*aligned<type>(address))
#define SHARED GLOBAL
#define BITCAST(type, value) __builtin_bit_cast(type, value)
#define shared_memory (self->shared)
#define SITE int site = __builtin_LINE()

template <typename T>
DEVICE T* aligned(const void* address) {
  if (__builtin_expect((u64)address % sizeof(T) != 0, 0)) {
    self->fault("a wide access is misaligned");
    __builtin_unreachable();
  }
  return (T*)address;
}

#define VECTORS(type)                                                \
  struct type##x2 {                                                  \
    type x, y;                                                       \
  };                                                                 \
  struct type##x4 {                                                  \
    type x, y, z, w;                                                 \
  };                                                                 \
  DEVICE type##x2 make_##type##x2(type x, type y) { return {x, y}; } \
  DEVICE type##x4 make_##type##x4(type x, type y, type z, type w) { return {x, y, z, w}; }
VECTORS(f32);
VECTORS(i32);
VECTORS(u32);
VECTORS(f64);
VECTORS(i64);
VECTORS(u64);

#define MATH(name)                               \
  DEVICE f32 name(auto... x)                     \
    requires(__is_same(decltype(x), f32) && ...) \
  {                                              \
    return __builtin_##name##f(x...);            \
  }                                              \
  DEVICE f64 name(auto... x)                     \
    requires(__is_same(decltype(x), f64) && ...) \
  {                                              \
    return __builtin_##name(x...);               \
  }
MATH(fabs);
MATH(sqrt);
MATH(floor);
MATH(ceil);
MATH(rint);
MATH(exp);
MATH(log);
MATH(sin);
MATH(cos);
MATH(atan);
MATH(tanh);
MATH(erf);
MATH(pow);
MATH(fmod);
#define FMA __builtin_elementwise_fma

DEVICE f32 f16_to_f32(f16 x) { return BITCAST(_Float16, x); }
DEVICE f16 f32_to_f16(f32 x) { return BITCAST(f16, (_Float16)x); }

DEVICE int laneOfThread() { return THREAD % kiln::sim::kWarpSize; }

template <typename T, typename Value>
DEVICE void shuffle_xor(T& result, Value value, int mask, SITE) {
  kiln::sim::Offer mine;
  result = (T)value;
  __builtin_memcpy(&mine, &result, sizeof(T));
  const kiln::sim::Offer* all = self->exchange(mine, site);
  __builtin_memcpy(&result, &all[laneOfThread() ^ mask], sizeof(T));
}

DEVICE void copy_async(bool exists, void* to, const void* from) {
  self->startCopy(aligned<f32x4>(to), exists ? aligned<f32x4>(from) : nullptr);
}
DEVICE void commit_copies() { self->commitCopies(); }
template <int pending>
DEVICE void await_copies() {
  self->awaitCopies(pending);
}

// Lanes 8 * i to 8 * i + 7 name the rows of matrix i. Lane 4 * g + t receives elements 2 * t and 2 * t + 1 of
// row g; or transposed, of column g.
template <bool transposed>
__attribute__((noinline)) static void loadMatrices(u32& a, u32& b, u32& c, u32& d, const void* row,
                                                   int site) {
  const kiln::sim::Offer* all = self->exchange({.address = aligned<f32x4>(row)}, site);
  const int g = laneOfThread() / 4, t = laneOfThread() % 4;
  u32* results[] = {&a, &b, &c, &d};
  for (int i = 0; i < 4; ++i) {
    const auto at = [&](int r, int column) -> u32 { return ((const u16*)all[8 * i + r].address)[column]; };
    *results[i] = transposed ? at(2 * t, g) | at(2 * t + 1, g) << 16 : at(g, 2 * t) | at(g, 2 * t + 1) << 16;
  }
}
DEVICE void load_matrices(u32& a, u32& b, u32& c, u32& d, const void* row, SITE) {
  loadMatrices<false>(a, b, c, d, row, site);
}
DEVICE void load_transposed(u32& a, u32& b, u32& c, u32& d, const void* row, SITE) {
  loadMatrices<true>(a, b, c, d, row, site);
}

DEVICE void round_to_tf32(u32& result, u32 bits) {
  const bool isFinite = (bits & 0x7f800000) != 0x7f800000;
  result = isFinite ? (bits + 0x1000) & ~0x1fffu : bits;
}

// Each register holds `width` neighbours along k. Lane 4 * g + t has, of A, rows g and g + 8 (registers 0 and
// 1) at the t-th place of k's first half, then the same of its second half; of B, column g at both places.
template <int width, f32 (*decode)(u32 bits, int position)>
__attribute__((noinline)) static f32x4 multiplyTile(u32x4 a, u32x2 b, f32x4 c, int site) {
  const u32 registers[] = {a.x, a.y, a.z, a.w, b.x, b.y};
  kiln::sim::Offer mine;
  for (int i = 0; i < 6 * width; ++i) mine.values[i] = decode(registers[i / width], i % width);
  const kiln::sim::Offer* all = self->exchange(mine, site);
  const int g = laneOfThread() / 4, t = laneOfThread() % 4;
  f32 sums[] = {c.x, c.y, c.z, c.w};
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8 * width; ++k) {
      const int half = k / (4 * width), place = k / width % 4, position = k % width;
      sums[i] += all[4 * g + place].values[(2 * half + i / 2) * width + position] *
                 all[4 * (2 * t + i % 2) + place].values[(4 + half) * width + position];
    }
  }
  return {sums[0], sums[1], sums[2], sums[3]};
}

#define MMA(type, width, element)                                                                            \
  DEVICE f32 decode_##type(u32 bits, int position) { return element; }                                       \
  DEVICE void mma_##type(f32& d0, f32& d1, f32& d2, f32& d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, \
                         f32 c0, f32 c1, f32 c2, f32 c3, SITE) {                                             \
    const f32x4 d = multiplyTile<width, decode_##type>({a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}, site);  \
    d0 = d.x, d1 = d.y, d2 = d.z, d3 = d.w;                                                                  \
  }
MMA(f16, 2, f16_to_f32(bits >> 16 * position));
MMA(bf16, 2, BITCAST(f32, bits >> 16 * position << 16));
MMA(tf32, 1, BITCAST(f32, bits & ~0x1fffu));

// dp4a. Like the integer mma without .satfinite, it wraps.
template <typename Byte>
DEVICE i32 addProducts(u32 left, u32 right, i32 sum) {
  u32 total = sum;
  for (int i = 0; i < 4; ++i) total += (Byte)(left >> 8 * i) * (i8)(right >> 8 * i);
  return (i32)total;
}

// m16n8k32. Of A, lane 4 * g + t has columns 4 * t to 4 * t + 3 of row g (register 0) and of row g + 8
// (register 1), and then the columns 16 further on. Of B, it has those places of column g.
template <typename Byte>
__attribute__((noinline)) static i32x4 multiplyByteTile(const kiln::sim::Offer& mine, i32x4 c, int site) {
  const kiln::sim::Offer* all = self->exchange(mine, site);
  const auto a = [&](int row, int k) { return all[row % 8 * 4 + k % 16 / 4].words[k / 16 * 2 + row / 8]; };
  const auto b = [&](int k, int column) { return all[column * 4 + k % 16 / 4].words[4 + k / 16]; };
  i32 sums[] = {c.x, c.y, c.z, c.w};
  for (int i = 0; i < 4; ++i) {
    const int row = laneOfThread() / 4 + i / 2 * 8, column = laneOfThread() % 4 * 2 + i % 2;
    for (int k = 0; k < 32; k += 4) sums[i] = addProducts<Byte>(a(row, k), b(k, column), sums[i]);
  }
  return {sums[0], sums[1], sums[2], sums[3]};
}

#define BYTE_PRODUCTS(byte)                                                                                  \
  DEVICE void dot_##byte(i32& result, u32 left, u32 right, i32 sum) {                                        \
    result = addProducts<byte>(left, right, sum);                                                            \
  }                                                                                                          \
  DEVICE void mma_##byte(i32& d0, i32& d1, i32& d2, i32& d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, \
                         i32 c0, i32 c1, i32 c2, i32 c3, SITE) {                                             \
    const i32x4 d = multiplyByteTile<byte>({.words = {a0, a1, a2, a3, b0, b1}}, {c0, c1, c2, c3}, site);     \
    d0 = d.x, d1 = d.y, d2 = d.z, d3 = d.w;                                                                  \
  }
BYTE_PRODUCTS(u8);
BYTE_PRODUCTS(i8);

template <auto kernel, typename... Parameters>
constexpr kiln::sim::Entry entryOf(void (*)(Parameters...)) {
  const auto run = [](void** parameters, const kiln::sim::Thread* thread) {
    self = thread;
    struct Call {
      Call(Parameters... values) { kernel(values...); }
    } call{*(Parameters*)*parameters++...};  // Braces evaluate in order.
  };
  return {run, sizeof...(Parameters)};
}
#define EXPORT(kernel) extern "C" const kiln::sim::Entry entry_##kernel = entryOf<kernel>(kernel);
