// A seeded random graph.
#pragma once

#include <fmt/core.h>

#include <cmath>
#include <numeric>
#include <set>

#include "test/harness/pruned.h"
#include "test/random/random_data.h"

namespace kiln::test {

using namespace ops;  // NOLINT(google-build-using-namespace): the graphs are written as formulas.

/// Every op keeps its result of order 1 and well conditioned, so that an error means a fault.
class RandomGraph {
 public:
  explicit RandomGraph(int seed) : test(seed), random_(seed) {
    Shape shape;
    const bool symbolic = chance(2);
    for (int64_t axis = 0, rank = between(2, 5); axis < rank; ++axis) {
      const int64_t size = axis == 0 ? between(1, 3) : between(1, axis == 1 || rank < 4 ? 40 : 9);
      shape.push_back(symbolic && axis != 1 && chance(2) ? test.symbol(fmt::format("d{}", axis), size)
                                                         : size);
    }
    values_ = {test.input(shape)};
    for (int64_t count = chance(2) ? between(1, 2) : 0; count > 0; --count)
      values_.push_back(randomConv(values_.back()));
    for (int64_t count = between(3, 12); count > 0; --count) {
      const Val next = grow(values_[values_.size() - 1 - (chance(3) ? below(std::ssize(values_)) : 0)]);
      if (next.rank() >= 1 && next.rank() <= 6 &&
          typicalValue(next->type.size()) < (symbolic ? 1 << 24 : 1 << 17))
        values_.push_back(next);
    }
    test.output(values_.back() + 0.5);
    test.output(pick(values_));
    if (chance(4)) addMaskedVolume();
  }

  Case test;
  /// The outputs that no rounding may change, and those that must be true wherever the reference's are.
  std::set<size_t> exactOutputs, tieOutputs;

 private:
  int64_t below(int64_t n) { return static_cast<int64_t>(random_() % n); }
  int64_t between(int64_t low, int64_t high) { return low + below(high - low + 1); }
  bool chance(int64_t oneIn) { return below(oneIn) == 0; }
  Val pick(const Vals& values) { return values[below(std::ssize(values))]; }
  Val operand(const Ints& shape) { return chance(3) ? test.input(toShape(shape)) : test.weight(shape); }
  Val scaled(const Ints& shape, int64_t terms) {
    return operand(shape) * (1 / std::sqrt(static_cast<double>(terms)));
  }

  Ints someAxes(Val x) {
    Ints axes = firstAxes(x.rank());
    std::erase_if(axes, [&](int64_t) { return chance(2); });
    return axes.empty() ? Ints{x.rank() - 1} : axes;
  }

  // An earlier value of the same shape, or a new one that broadcasts to it.
  Val partner(Val x) {
    Vals alike = values_;
    std::erase_if(alike, [&](Val other) { return other.shape() != x.shape(); });
    if (chance(2)) return pick(alike);
    Ints shape;
    for (int64_t axis = below(x.rank()); axis < x.rank(); ++axis)
      shape.push_back(chance(2) ? x.dim(axis).asInt().value_or(1) : 1);
    return operand(shape);
  }

  Val grow(Val x) {
    const int64_t axis = below(x.rank());
    switch (below(22)) {
      case 0: return max(x, -0.2);
      case 1: return tanh(x);
      case 2: return x / (1 + exp(-x));
      case 3:
      case 4: return x + partner(x);
      case 5: return x * (partner(x) + 1.5);
      case 6:
      case 7:
      case 8: return randomConv(x);
      case 9: return randomMatmul(x);
      case 10: return randomPool(x);
      case 11: return randomTranspose(x);
      case 12: return randomReshape(x, axis);
      case 13: return concat(chance(2) ? Vals{x, tanh(x)} : Vals{erf(x), x, x}, axis);
      case 14: return randomSlice(x, axis);
      case 15: return randomPad(x, axis);
      case 16:  // Equal values normalize to zeros, which have no relative error.
        return chance(2) ? softmax(x, someAxes(x)) : normalize(x, someAxes(x), 0.1, chance(2)) + 0.5;
      case 17: return x + (chance(2) ? mean(x, someAxes(x)) : reduce(x, someAxes(x), Reducer::Max));
      case 18: return take(x, test.g.constant(Tensor::ofInts(DType::I64, {3}, {0, -1, 0})), axis);
      case 19: return randomAttention(x);
      case 20: return randomConv(randomChannelNorm(randomConv(x)));
      default: return tanh(cumulate(x * 0.2, axis, Reducer::Sum, false, chance(2)));
    }
  }

  // Convs that are large enough for Winograd, over a mask or flat regions, and then an op that is not
  // continuous.
  void addMaskedVolume() {
    const int64_t rank = between(2, 3), channels = 8 * between(1, 2);
    Ints shape = {1, channels};
    for (int64_t axis = 0; axis < rank; ++axis) shape.push_back(between(6, rank == 2 ? 24 : 9));
    const Ints filter = joined({channels, channels}, Ints(rank, 3));
    const bool counts = chance(2);
    Val x = test.input(drawData(counts ? Texture::Mask : Texture::Flat, shape, random_));
    for (int64_t layers = between(1, 2); layers > 0; --layers) {
      const Val ones = broadcast(test.g.scalar(DType::F32, 1), toShape(filter));
      x = convolve(max(x, -0.2), counts ? ones : scaled(filter, elementCount(filter) / channels));
    }
    (counts ? exactOutputs : tieOutputs).insert(test.model.outputNames.size());
    if (counts) {
      const Val small = eq(floor(x), x) & (log(x) < 0.3);
      return test.output(pick({x > 0, cast(x, DType::I32), small, abs(1 / x) < 1e3}));
    }
    const int64_t axis = 2 + below(rank);
    test.output(eq(sliceAxis(x, axis, 0, x.dim(axis) - 1), sliceAxis(x, axis, 1, x.dim(axis) - 1)));
  }

  Val randomConv(Val x) {
    if (x.rank() < 3 || x.rank() > 5 || !x.dim(1).isConst() || x.dim(1).value() > 128) return x;
    const int64_t channels = x.dim(1).value();
    const int64_t groups = chance(4) ? channels : channels % 2 == 0 && chance(4) ? 2 : 1;
    Ints shape = {chance(2) ? channels : groups * between(1, groups > 2 ? 2 : 24), channels / groups};
    ConvForm form{.groups = groups};
    for (int axis = 2; axis < x.rank(); ++axis) {
      shape.push_back(chance(2) ? 3 : between(1, 5));
      form.strides.push_back(chance(4) ? 2 : 1);
      form.dilations.push_back(chance(6) ? 2 : 1);
      const int64_t reach = (shape.back() - 1) * form.dilations.back();
      form.padsBefore.push_back(between(0, reach));
      form.padsAfter.push_back(reach - form.padsBefore.back());
    }
    if (chance(6)) {
      Window window{Ints(shape.begin() + 2, shape.end()), form.strides, form.dilations,
                    toShape(form.padsBefore)};
      for (int axis = 0; axis < window.rank(); ++axis)
        window.size.push_back(x.dim(axis + 2) * form.strides[axis] + form.padsAfter[axis]);
      shape[1] = shape[0] / groups;
      shape[0] = channels;
      return convTranspose(x, scaled(shape, channels), window, groups);
    }
    return convolve(x, scaled(shape, elementCount(shape) / shape[0]), form);
  }

  Val randomMatmul(Val x) {
    if (x.rank() < 2) return x;
    if (x.dim(-1).isConst() && chance(4))
      return matmul(x, test.g.constant(pruned({x.dim(-1).value(), between(16, 64)}, 1, 16, 10)));
    if (x.dim(-1).isConst() && !chance(3))
      return matmul(x, scaled({x.dim(-1).value(), between(1, 40)}, x.dim(-1).value()));
    Ints order = firstAxes(x.rank());
    std::swap(order.end()[-1], order.end()[-2]);
    return matmul(x, transpose(tanh(x), order)) / cast(test.g.dim(x.dim(-1)), DType::F32);
  }

  Val randomAttention(Val x) {
    if (x.rank() < 2 || !x.dim(-1).isConst()) return x;
    const int64_t depth = x.dim(-1).value();
    const Val keys = chance(2) ? tanh(x) : scaled({between(1, 150), depth}, 4);
    Ints order = firstAxes(keys.rank());
    std::swap(order.end()[-1], order.end()[-2]);
    Val scores = matmul(tanh(x), transpose(keys, order)) / std::sqrt(static_cast<double>(depth));
    if (chance(2)) scores = scores + operand({scores.dim(-1).asInt().value_or(1)});
    return matmul(softmax(scores, {scores.rank() - 1}), keys + 1);
  }

  // An instance norm or a group norm, with a gain and perhaps an activation.
  Val randomChannelNorm(Val x) {
    if (x.rank() < 3 || !x.dim(1).isConst()) return x;
    const int64_t channels = x.dim(1).value(), groups = std::gcd(channels, between(0, 4));
    const Val rows = reshape(
        x, {x.dim(0), groups, product({x.shape().begin() + 2, x.shape().end()}) * (channels / groups)});
    Ints perChannel(x.rank() - 1, 1);
    perChannel[0] = channels;
    const Val y = reshape(normalize(rows, {2}, 0.1), x.shape()) * (operand(perChannel) + 1.5);
    return chance(2) ? max(y, -0.2) : y;
  }

  Val randomPool(Val x) {
    Window window{.dilations = Ints(x.rank(), 1)};
    for (const Expr dim : x.shape()) {
      window.filter.push_back(chance(2) ? 1 : 3);
      window.strides.push_back(chance(4) ? 2 : 1);
      window.pads.emplace_back(window.filter.back() / 2);
      window.size.push_back(ceilDiv(dim, window.strides.back()));
    }
    return chance(2) ? pool(x, window, Reducer::Max)
                     : pool(x, window, Reducer::Sum) / static_cast<double>(window.taps());
  }

  Val randomTranspose(Val x) {
    Ints order = firstAxes(x.rank());
    for (int64_t i = 1; i < x.rank(); ++i) std::swap(order[i], order[below(i + 1)]);
    return transpose(x, order);
  }

  Val randomReshape(Val x, int64_t axis) {
    Shape shape = x.shape();
    if (axis > 0 && chance(2)) {
      shape[axis - 1] = shape[axis - 1] * shape[axis];
      shape.erase(shape.begin() + axis);
    } else if (axis > 0 && chance(2)) {
      std::swap(shape[axis - 1], shape[axis]);
    } else {
      const int64_t factor = std::gcd(knownDivisor(shape[axis]), between(1, 6));
      shape[axis] = shape[axis] / factor;
      shape.insert(shape.begin() + axis + below(2), factor);
    }
    return reshape(x, shape);
  }

  Val randomSlice(Val x, int64_t axis) {
    Exprs starts(x.rank(), 0);
    Exprs steps(x.rank(), 1);
    Shape shape = x.shape();
    const int64_t step = between(1, 2);
    const bool backwards = chance(2);
    starts[axis] = backwards ? shape[axis] - 1 : 0;
    steps[axis] = backwards ? -step : step;
    shape[axis] = ceilDiv(shape[axis], step);
    return slice(x, starts, steps, shape);
  }

  Val randomPad(Val x, int64_t axis) {
    Exprs before(x.rank(), 0);
    Exprs after(x.rank(), 0);
    before[axis] = below(3);
    after[axis] = below(3);
    return pad(x, test.g.scalar(DType::F32, chance(2) ? 0 : 0.25), before, after);
  }

  std::mt19937 random_;
  Vals values_;
};

}  // namespace kiln::test
