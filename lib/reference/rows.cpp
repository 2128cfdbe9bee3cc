// Ops that work along axes: reductions, softmax, norms, running totals, sorting and suppression.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "lib/reference/routines.h"

namespace kiln::reference {
namespace {

// Applies `function(row, result)` to each row of the first input, and returns the results in the shape of
// the first output. A Result is an element like the input's or, under `positions`, an int64_t.
template <typename T, typename Result = T, typename Function>
Tensor mapRows(const Call& call, Function function, bool positions = false) {
  const Ints axes =
      call.node.attrs.contains("axis") ? Ints{call.node.integer("axis")} : call.node.get<Ints>("axes");
  Ints order = firstAxes(call.inputs[0].rank());
  std::erase_if(order, [&](int64_t axis) { return std::ranges::count(axes, axis) > 0; });
  order.insert(order.end(), axes.begin(), axes.end());
  const Tensor x = transposed(widened(call.inputs[0]), order);
  const Tensor result(positions ? DType::I64 : x.dtype(), permuted(call.shape(), order));
  const int64_t length = elementCount(permuted(call.inputs[0].shape(), axes));
  const int64_t results = elementCount(permuted(call.shape(), axes));
  for (int64_t row = 0; row * results < result.size(); ++row) {
    function(x.as<T>().subspan(row * length, length), result.as<Result>().subspan(row * results, results));
  }
  return transposed(result, inversePermutation(order));
}

using Floats = std::span<double>;

double meanOf(Floats row) { return std::accumulate(row.begin(), row.end(), 0.0) / row.size(); }

double meanSquareAbout(double center, Floats row) {
  double total = 0;
  for (const double x : row) total += (x - center) * (x - center);
  return total / row.size();
}

Tensors reduce(const Call& call) {
  const Reducer reducer = reducerOf(call.node);
  const DType dtype = call.inputs[0].dtype();
  return {withWidest(dtype, [&]<typename T>(T) {
    return mapRows<T>(call, [&](std::span<T> row, std::span<T> out) {
      out[0] = neutral<T>(reducer, dtype);
      for (const T x : row) out[0] = reduced(reducer, out[0], x);
    });
  })};
}

Tensors argReduce(const Call& call) {
  const bool largest = reducerOf(call.node) == Reducer::Max;
  const bool last = call.node.flag("last");
  return {withWidest(call.inputs[0].dtype(), [&]<typename T>(T) {
    const auto beats = [&](T a, T b) {
      return (largest ? a > b : a < b) || (isNanValue(a) && !isNanValue(b));
    };
    const auto find = [&](std::span<T> row, std::span<int64_t> best) {
      for (int64_t i = 1; i < std::ssize(row); ++i) {
        if (last ? !beats(row[best[0]], row[i]) : beats(row[i], row[best[0]])) best[0] = i;
      }
    };
    return mapRows<T, int64_t>(call, find, true);
  })};
}

Tensors softmax(const Call& call) {
  const bool log = call.node.flag("log");
  return {mapRows<double>(call, [&](Floats row, Floats out) {
    const double largest = std::ranges::max(row);
    double total = 0;
    for (const double x : row) total += std::exp(x - largest);
    std::ranges::transform(row, out.begin(), [&](double x) {
      return log ? x - largest - std::log(total) : std::exp(x - largest) / total;
    });
  })};
}

Tensors normalize(const Call& call) {
  const double epsilon = call.node.get<double>("epsilon");
  const bool centers = call.node.flag("center");
  return {mapRows<double>(call, [&](Floats row, Floats out) {
    const double center = centers ? meanOf(row) : 0;
    const double deviation = std::sqrt(meanSquareAbout(center, row) + epsilon);
    std::ranges::transform(row, out.begin(), [&](double x) { return (x - center) / deviation; });
  })};
}

Tensors moments(const Call& call) {
  return {mapRows<double>(call, [](Floats row, Floats out) { out[0] = meanOf(row); }),
          mapRows<double>(call, [](Floats row, Floats out) { out[0] = meanSquareAbout(meanOf(row), row); })};
}

Tensors cumulate(const Call& call) {
  const Reducer reducer = reducerOf(call.node);
  const bool reverse = call.node.flag("reverse");
  const bool exclusive = call.node.flag("exclusive");
  const DType dtype = call.inputs[0].dtype();
  return {withWidest(dtype, [&]<typename T>(T) {
    return mapRows<T>(call, [&](std::span<T> row, std::span<T> out) {
      T running = neutral<T>(reducer, dtype);
      for (size_t step = 0; step < row.size(); ++step) {
        const size_t i = reverse ? row.size() - 1 - step : step;
        const T before = running;
        running = reduced(reducer, running, row[i]);
        out[i] = exclusive ? before : running;
      }
    });
  })};
}

Tensors argSort(const Call& call) {
  const bool descending = call.node.flag("descending");
  return {withWidest(call.inputs[0].dtype(), [&]<typename T>(T) {
    const auto less = [](T a, T b) { return a < b || (isNanValue(b) && !isNanValue(a)); };
    const auto sort = [&](std::span<T> row, std::span<int64_t> out) {
      Ints order = firstAxes(std::ssize(row));
      const auto before = [&](int64_t i, int64_t j) {
        return descending ? less(row[j], row[i]) : less(row[i], row[j]);
      };
      std::ranges::sort(order,
                        [&](int64_t i, int64_t j) { return before(i, j) || (!before(j, i) && i < j); });
      std::copy_n(order.begin(), out.size(), out.begin());
    };
    return mapRows<T, int64_t>(call, sort, true);
  })};
}

// In the boxes' own precision, so that an overlap of exactly the threshold compares as it does in a kernel.
template <typename T>
double overlapOf(const double* a, const double* b) {
  const auto extent = [](T low, T high) { return high - low; };
  T shared = 1;
  for (const int axis : {0, 1}) {
    shared *= std::max<T>(0, extent(std::max(a[axis], b[axis]), std::min(a[axis + 2], b[axis + 2])));
  }
  const auto area = [&](const double* box) { return extent(box[0], box[2]) * extent(box[1], box[3]); };
  return shared > 0 ? shared / (area(a) + area(b) - shared) : 0;
}

Tensors suppress(const Call& call) {
  const auto overlap = call.inputs[0].dtype() == DType::F64 ? overlapOf<double> : overlapOf<float>;
  const Tensor boxes = widened(call.inputs[0]);
  const double* corners = boxes.as<double>().data();
  const double threshold = call.inputs[2].getDouble(0);
  const Tensor result(DType::Bool, call.shape());
  const std::span<bool> kept = result.as<bool>();
  for (int64_t box = 0; box < result.size(); ++box) {
    kept[box] = call.inputs[1].getInt(box) != 0;
    for (int64_t earlier = box - box % result.shape().back(); earlier < box && kept[box]; ++earlier) {
      kept[box] = !(kept[earlier] && overlap(corners + 4 * earlier, corners + 4 * box) > threshold);
    }
  }
  return {result};
}

}  // namespace

Routines rowRoutines() {
  return {{"reduce", reduce},   {"arg_reduce", argReduce}, {"softmax", softmax},  {"normalize", normalize},
          {"moments", moments}, {"cumulate", cumulate},    {"arg_sort", argSort}, {"suppress", suppress}};
}

}  // namespace kiln::reference
