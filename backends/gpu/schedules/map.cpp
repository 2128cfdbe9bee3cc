// The generic map emitter. Neighbouring threads take neighbouring elements, so their accesses coalesce.
#include <numeric>
#include <utility>

#include "backends/gpu/intrinsics.h"
#include "backends/gpu/schedules/schedules.h"

namespace kiln::gpu {
namespace {

constexpr int kThreads = 256;

int lanesFor(const TensorType& domain) {
  const int64_t axis = innermostAxis(domain);
  const int most = bytesOf(domain.dtype) == 2 ? 8 : 4;
  return axis < 0 ? 1 : static_cast<int>(std::gcd(knownDivisor(domain.shape[axis]), most));
}

/// Few items go in smaller blocks, so that every multiprocessor gets some.
int threadsFor(Expr items, const GpuSpec& gpu) {
  if (items->range.max <= kWarpSize) return kWarpSize;
  if (gpu.prefersTextures()) return kTextureThreads;
  int threads = kThreads;
  while (threads > 2 * kWarpSize && typicalValue(items) < int64_t{threads} * gpu.multiprocessors)
    threads /= 2;
  return threads;
}

}  // namespace

Exprs splitCounter(LoopBuilder& code, Expr flat, const Shape& extents,
                   const std::vector<std::string>& names) {
  Exprs index = unflatten(flat, extents);
  for (size_t axis = 0; axis < index.size(); ++axis) {
    if (index[axis].isConst()) continue;
    const Expr counter = makeCounter(names[axis], extents[axis]);
    code.emit(stmt::Let{counter, std::exchange(index[axis], counter)});
  }
  return index;
}

void mapOver(Kernel& kernel, const std::string& stage, const TensorType& domain, bool vectorize,
             const Backend::MapBody& body) {
  const bool usesTexels = kernel.target.gpu.prefersTextures();
  const int64_t inner = innermostAxis(domain);
  const int lanes = !vectorize ? 1 : usesTexels && texelAxis(domain) >= 0 ? kTexelLanes : lanesFor(domain);
  const Ints order = domain.axisOrder();
  Shape extents = domain.shape;
  if (lanes > 1) extents[inner] = ceilDiv(extents[inner], lanes);
  const Expr items = product(extents);
  const int threads = threadsFor(items, kernel.target.gpu);
  kernel.stage(stage, ceilDiv(items, threads), threads, [&](LoopBuilder& code, Expr block, Expr thread) {
    const Expr item = block * threads + thread;
    code.when(item < items, [&] {
      const Expr position = splitCounter(code, item, {items}, {"item"})[0];
      Exprs index = permuted(unflatten(position, permuted(extents, order)), inversePermutation(order));
      if (lanes > 1) index[inner] = index[inner] * lanes + laneIndex(lanes);
      const bool isWhole = lanes == 1 || knownDivisor(domain.shape[inner]) % lanes == 0;
      body(code, index, isWhole ? true : index[inner] < domain.shape[inner]);
    });
  });
}

// A square goes through shared memory, read along the input's innermost axis and written along the output's.
bool tryTiledTranspose(Kernel& kernel) {
  constexpr int kSide = 32, kPitch = kSide + 1, kRowsAtOnce = kThreads / kSide, kLeastExtent = 8;
  if (!kernel.node.is("copy")) return false;
  const TensorType& type = kernel.node.output()->type;
  const int64_t readAxis = innermostAxis(kernel.node.inputs[0]->type), writeAxis = innermostAxis(type);
  if (readAxis == writeAxis || typicalValue(min(type.shape[readAxis], type.shape[writeAxis])) < kLeastExtent)
    return false;

  Shape squares = type.shape;
  for (const int64_t axis : {readAxis, writeAxis}) squares[axis] = ceilDiv(squares[axis], kSide);
  kernel.stage("transpose", product(squares), kThreads, [&](LoopBuilder& code, Expr block, Expr thread) {
    const Buffer square = code.allocate("square", computeType(type.dtype), Scope::Shared, kSide * kPitch);
    const auto sweep = [&](bool isRead, const std::function<void(const Exprs&, Expr, Expr)>& move) {
      const auto visit = [&](Expr pass) {
        const Expr fast = thread % kSide, slow = pass * kRowsAtOnce + thread / kSide;
        const Expr alongRead = isRead ? fast : slow, alongWrite = isRead ? slow : fast;
        Exprs index = unflatten(block, squares);
        index[readAxis] = index[readAxis] * kSide + alongRead;
        index[writeAxis] = index[writeAxis] * kSide + alongWrite;
        move(index, index[readAxis] < type.shape[readAxis] && index[writeAxis] < type.shape[writeAxis],
             alongWrite * kPitch + alongRead);
      };
      code.loop("pass", kSide / kRowsAtOnce, visit, kSide / kRowsAtOnce);
    };
    sweep(true, [&](const Exprs& index, Expr inside, Expr cell) {
      code.store(square, cell, kernel.ports.load(code, 0, index, inside));
    });
    code.barrier();
    sweep(false, [&](const Exprs& index, Expr inside, Expr cell) {
      kernel.ports.store(code, index, code.load(square, cell), inside);
    });
  });
  return true;
}

}  // namespace kiln::gpu
