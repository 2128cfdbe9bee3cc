// Convolutions, matrix products and pools. A product gathers a few columns of its right operand at a time.
#include <algorithm>

#include "lib/graph/ops.h"
#include "lib/reference/evaluator.h"
#include "lib/reference/routines.h"
#include "lib/support/error.h"
#include "lib/support/parallel.h"

namespace kiln::reference {
namespace {

constexpr int64_t kColumns = 16;
constexpr int64_t kOutside = -1;

// For each of `count` matrices: result[rows, columns] = left[rows, depth] x right[depth, columns].
template <typename T>
struct Product {
  using Panel = std::vector<std::array<T, kColumns>>;

  int64_t count, rows, depth, columns;
  std::function<const T*(int64_t matrix)> left;
  std::function<void(int64_t matrix, int64_t first, int64_t width, Panel&)> gatherRight;

  void writeTo(T* result) const {
    const int64_t panels = (columns + kColumns - 1) / kColumns;
    parallelFor(count * panels, [&](int64_t task) {
      const int64_t matrix = task / panels;
      const int64_t first = task % panels * kColumns;
      const int64_t width = std::min(kColumns, columns - first);
      Panel panel(depth);
      gatherRight(matrix, first, width, panel);
      const T* factors = left(matrix);
      for (int64_t row = 0; row < rows; ++row) {
        const auto sums = multiply(factors + row * depth, panel);
        std::copy_n(sums.begin(), width, result + (matrix * rows + row) * columns + first);
      }
    });
  }

  static std::array<T, kColumns> multiply(const T* row, const Panel& panel) {
    std::array<T, kColumns> sums{};
    for (size_t k = 0; k < panel.size(); ++k) {
      for (int64_t j = 0; j < kColumns; ++j) sums[j] += row[k] * panel[k][j];
    }
    return sums;
  }
};

Ints unflattened(int64_t position, const Ints& shape) {
  Ints index(shape.size());
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0; position /= shape[axis--]) {
    index[axis] = position % shape[axis];
  }
  return index;
}

template <typename T>
Tensor matmul(const Call& call) {
  const Tensor a = widened(call.inputs[0]);
  const Tensor b = widened(call.inputs[1]);
  Tensor result(a.dtype(), call.shape());
  const Ints batch(result.shape().begin(), result.shape().end() - 2);
  const auto matrixOf = [&](const Tensor& x, int64_t matrix) {
    const Ints index = unflattened(matrix, batch);
    const Ints strides = broadcastStrides(x.shape(), x.rank());
    const T* start = x.as<T>().data();
    for (size_t axis = 0; axis < index.size(); ++axis) start += index[axis] * strides[axis];
    return start;
  };
  Product<T> product{elementCount(batch), a.shape()[a.rank() - 2], a.shape().back(), b.shape().back()};
  product.left = [&](int64_t matrix) { return matrixOf(a, matrix); };
  product.gatherRight = [&](int64_t matrix, int64_t first, int64_t width, auto& panel) {
    const T* right = matrixOf(b, matrix) + first;
    for (int64_t k = 0; k < product.depth; ++k)
      std::copy_n(right + k * product.columns, width, panel[k].begin());
  };
  product.writeTo(result.as<T>().data());
  return result;
}

// Where each tap of a convolution reads.
struct Geometry {
  Window window;
  Ints pads, input, output;
  bool transposed;

  // For each tap, an offset into one channel of the input, or kOutside.
  Ints sources(int64_t position) const {
    const Ints index = unflattened(position, output);
    Ints offsets;
    Ints tap(index.size(), 0);
    do offsets.push_back(source(index, tap));
    while (advance(tap, window.filter));
    return offsets;
  }

  int64_t source(const Ints& index, const Ints& tap) const {
    int64_t offset = 0;
    for (size_t axis = 0; axis < index.size(); ++axis) {
      const int64_t shift = tap[axis] * window.dilations[axis] - pads[axis];
      const int64_t stride = window.strides[axis];
      if (transposed && (index[axis] - shift) % stride != 0) return kOutside;
      const int64_t at = transposed ? (index[axis] - shift) / stride : index[axis] * stride + shift;
      if (at < 0 || at >= input[axis]) return kOutside;
      offset = offset * input[axis] + at;
    }
    return offset;
  }
};

template <typename T>
Tensor conv(const Call& call) {
  const Tensor x = widened(call.inputs[0]);
  const Geometry geometry{Window::of(call.node), call.sizes("pads"),
                          Ints(x.shape().begin() + 2, x.shape().end()), call.sizes("size"),
                          call.node.is("conv_transpose")};
  Tensor result(x.dtype(), call.shape());
  const int64_t groups = call.node.integer("groups");
  const int64_t channels = x.shape()[1] / groups;
  const int64_t filters = result.shape()[1] / groups;
  const int64_t taps = geometry.window.taps();
  const int64_t volume = elementCount(geometry.input);
  Tensor weight = widened(call.inputs[1]);
  if (geometry.transposed)
    weight = transposed(weight.reshaped({groups, channels, filters, taps}), {0, 2, 1, 3});

  Product<T> product{x.shape()[0] * groups, filters, channels * taps, elementCount(geometry.output)};
  product.left = [&](int64_t image) {
    return weight.as<T>().data() + image % groups * filters * product.depth;
  };
  product.gatherRight = [&](int64_t image, int64_t first, int64_t width, auto& panel) {
    std::vector<Ints> sources;
    for (int64_t j = 0; j < width; ++j) sources.push_back(geometry.sources(first + j));
    for (int64_t k = 0; k < product.depth; ++k) {
      const T* channel = x.as<T>().data() + (image * channels + k / taps) * volume;
      const int64_t tap = k % taps;
      for (int64_t j = 0; j < width; ++j) {
        if (sources[j][tap] != kOutside) panel[k][j] = channel[sources[j][tap]];
      }
    }
  };
  product.writeTo(result.as<T>().data());
  return result;
}

// One tap at a time, over the outputs for which that tap lies inside the input.
template <typename T>
Tensor pool(const Call& call) {
  const Tensor x = widened(call.inputs[0]);
  const Window window = Window::of(call.node);
  const Ints pads = call.sizes("pads");
  const Reducer reducer = reducerOf(call.node);
  Tensor result(x.dtype(), call.shape());
  std::ranges::fill(result.as<T>(), neutral<T>(reducer, call.inputs[0].dtype()));
  Ints tap(x.rank(), 0);
  do {
    View from{x};
    View to{result};
    Ints extents;
    for (int axis = 0; axis < x.rank(); ++axis) {
      const int64_t shift = tap[axis] * window.dilations[axis] - pads[axis];
      const int64_t stride = window.strides[axis];
      const auto outputsBefore = [&](int64_t position) {
        return std::clamp<int64_t>((position - shift + stride - 1) / stride, 0, result.shape()[axis]);
      };
      const int64_t first = outputsBefore(0);
      extents.push_back(outputsBefore(x.shape()[axis]) - first);
      from.offset += (first * stride + shift) * from.strides[axis];
      from.strides[axis] *= stride;
      to.offset += first * to.strides[axis];
    }
    forEachRun(extents, {from.strides, to.strides}, [&](const Run& run) {
      for (int64_t i = 0; i < run.length; ++i) {
        T& total = result.as<T>()[to.offset + run.at(1, i)];
        total = reduced(reducer, total, x.as<T>()[from.offset + run.at(0, i)]);
      }
    });
  } while (advance(tap, window.filter));
  return result;
}

Tensors attention(const Call& call) {
  using namespace ops;
  Graph graph;
  GraphBuilder g(graph);
  Vals x;
  for (const Tensor& input : call.inputs) x.push_back(g.constant(widened(input)));
  const Val scores = ops::matmul(x[0], x[1]) * call.node.get<double>("scale");
  graph.results = {
      ops::matmul(softmax(x.size() > 3 ? scores + x[3] : scores, {scores.rank() - 1}), x[2]).value()};
  return evaluate(graph, {});
}

// An integer product, as the plain one of its input less the zero point.
template <Tensor (*kProduct)(const Call&)>
Tensors centered(const Call& call) {
  const Tensor x = widened(call.inputs[0]);
  const int64_t zero = call.inputs[2].getInt(0);
  for (int64_t& element : x.as<int64_t>()) element -= zero;
  return {kProduct({call.node, {x, call.inputs[1]}, call.symbols})};
}

// A weight of codes, which are unpacked as they are gathered.
Tensors lowBitMatmul(const Call& call) {
  const Tensor x = widened(call.inputs[0]), scales = widened(call.inputs[2]);
  const Tensor &codes = call.inputs[1], &zeros = call.inputs[3];
  const int64_t bits = call.node.integer("bits"), block = call.node.integer("block");
  const auto placeIn = [](const Tensor& panels, int64_t row, int64_t column) {
    const int64_t width = panels.shape()[2];
    return panels.size() == 1 ? 0 : (column / width * panels.shape()[1] + row) * width + column % width;
  };
  Tensor result(DType::F64, call.shape());
  const int64_t rows = elementCount({x.shape().begin(), x.shape().end() - 1});
  Product<double> product{1, rows, x.shape().back(), result.shape().back()};
  product.left = [&](int64_t) { return x.as<double>().data(); };
  product.gatherRight = [&](int64_t, int64_t first, int64_t width, auto& panel) {
    for (int64_t n = first; n < first + width; ++n) {
      for (int64_t k = 0; k < product.depth; ++k) {
        const uint32_t code =
            (codes.as<uint32_t>()[placeIn(codes, k * bits / 32, n)] >> (k * bits % 32)) % (1 << bits);
        panel[k][n - first] = (code - zeros.getDouble(placeIn(zeros, k / block, n))) *
                              scales.as<double>()[placeIn(scales, k / block, n)];
      }
    }
  };
  product.writeTo(result.as<double>().data());
  return {result};
}

bool onFloats(const Call& call) { return isFloat(call.inputs[0].dtype()); }

}  // namespace

Routines contractionRoutines() {
  const Routine convolve = [](const Call& call) {
    return Tensors{onFloats(call) ? conv<double>(call) : conv<uint64_t>(call)};
  };
  const Routine multiply = [](const Call& call) {
    return Tensors{onFloats(call) ? matmul<double>(call) : matmul<uint64_t>(call)};
  };
  const Routine slide = [](const Call& call) {
    return Tensors{withWidest(call.inputs[0].dtype(), [&]<typename T>(T) { return pool<T>(call); })};
  };
  return {{"conv", convolve},
          {"conv_transpose", convolve},
          {"matmul", multiply},
          {"integer_conv", centered<conv<uint64_t>>},
          {"integer_matmul", centered<matmul<uint64_t>>},
          {"low_bit_matmul", lowBitMatmul},
          {"pool", slide},
          {"attention", attention}};
}

}  // namespace kiln::reference
