#include "lib/reference/strided.h"

#include <algorithm>
#include <cstring>

#include "lib/graph/tensor_type.h"
#include "lib/support/narrow_float.h"
#include "lib/support/parallel.h"

namespace kiln::reference {
namespace {

constexpr int64_t kElementsPerTask = 1 << 17;

struct Axis {
  int64_t extent = 1;
  std::array<int64_t, 4> strides{};
};

// Innermost first. Axes that are contiguous in every operand become one.
std::vector<Axis> mergeAxes(const Ints& shape, const std::vector<Ints>& strides) {
  std::vector<Axis> axes;
  for (int64_t i = std::ssize(shape) - 1; i >= 0; --i) {
    if (shape[i] == 1) continue;
    Axis axis{shape[i]};
    bool continues = !axes.empty();
    for (size_t k = 0; k < strides.size(); ++k) {
      axis.strides[k] = strides[k][i];
      continues = continues && axis.strides[k] == axes.back().strides[k] * axes.back().extent;
    }
    if (continues) {
      axes.back().extent *= axis.extent;
    } else {
      axes.push_back(axis);
    }
  }
  if (axes.empty()) axes.emplace_back();
  return axes;
}

void walk(const std::vector<Axis>& axes, int64_t first, int64_t last,
          const std::function<void(const Run&)>& body) {
  Run run{.step = axes[0].strides};
  Ints index(axes.size());
  const auto move = [&](size_t axis, int64_t by) {
    index[axis] += by;
    for (size_t k = 0; k < run.start.size(); ++k) run.start[k] += by * axes[axis].strides[k];
  };
  for (size_t axis = 0, rest = first; axis < axes.size(); rest /= axes[axis++].extent) {
    move(axis, static_cast<int64_t>(rest % axes[axis].extent));
  }
  for (int64_t done = first; done < last; done += run.length) {
    run.length = std::min(axes[0].extent - index[0], last - done);
    body(run);
    move(0, -index[0]);
    for (size_t axis = 1; axis < axes.size(); ++axis) {
      move(axis, 1);
      if (index[axis] < axes[axis].extent) break;
      move(axis, -index[axis]);
    }
  }
}

template <typename From, typename To>
void copyAs(const Ints& shape, const View& from, const View& to) {
  const From* source = from.tensor.as<From>().data() + from.offset;
  To* target = to.tensor.as<To>().data() + to.offset;
  forEachRun(shape, {from.strides, to.strides}, [=](const Run& given) {
    const Run run = given;  // The stores below could alias a reference.
    for (int64_t i = 0; i < run.length; ++i) target[run.at(1, i)] = static_cast<To>(source[run.at(0, i)]);
  });
}

void convertElement(const Tensor& from, Tensor& to, int64_t i, bool saturate) {
  if (isNarrowFloat(to.dtype())) {
    const uint32_t code = encodeNarrowFloat(to.dtype(), from.getDouble(i), saturate);
    std::memcpy(to.bytes() + i * bytesOf(to.dtype()), &code, bytesOf(to.dtype()));
  } else if (isFloat(from.dtype()) || isFloat(to.dtype())) {
    to.setDouble(i, from.getDouble(i));
  } else {
    to.setInt(i, from.getInt(i));
  }
}

}  // namespace

void forEachRun(const Ints& shape, const std::vector<Ints>& strides,
                const std::function<void(const Run&)>& body) {
  const int64_t size = elementCount(shape);
  const std::vector<Axis> axes = mergeAxes(shape, strides);
  parallelFor((size + kElementsPerTask - 1) / kElementsPerTask, [&](int64_t task) {
    walk(axes, task * kElementsPerTask, std::min(size, (task + 1) * kElementsPerTask), body);
  });
}

Ints stridesOf(const Ints& shape) {
  Ints strides(shape.size(), elementCount(shape) > 0 ? 1 : 0);
  for (int64_t axis = std::ssize(shape) - 1; axis > 0; --axis)
    strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

Ints broadcastStrides(const Ints& shape, size_t rank) {
  Ints strides = stridesOf(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) strides[axis] = 0;
  }
  strides.insert(strides.begin(), rank - shape.size(), 0);
  return strides;
}

bool advance(Ints& index, const Ints& shape) {
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    if (++index[axis] < shape[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

void copyElements(const Ints& shape, const View& from, const View& to) {
  switch (bytesOf(from.tensor.dtype())) {
    case 1: return copyAs<uint8_t, uint8_t>(shape, from, to);
    case 2: return copyAs<uint16_t, uint16_t>(shape, from, to);
    case 4: return copyAs<uint32_t, uint32_t>(shape, from, to);
    default: return copyAs<uint64_t, uint64_t>(shape, from, to);
  }
}

Tensor collect(const Ints& shape, const View& from) {
  Tensor result(from.tensor.dtype(), shape);
  copyElements(shape, from, {result});
  return result;
}

Tensor transposed(const Tensor& x, const Ints& perm) {
  if (std::ranges::is_sorted(perm)) return x;
  return collect(permuted(x.shape(), perm), {x, permuted(stridesOf(x.shape()), perm)});
}

Tensor converted(const Tensor& x, DType to, bool saturate) {
  if (x.dtype() == to) return x;
  Tensor result(to, x.shape());
  if (x.dtype() == DType::F32 && to == DType::F64) {
    copyAs<float, double>(x.shape(), {x}, {result});
  } else if (x.dtype() == DType::F64 && to == DType::F32) {
    copyAs<double, float>(x.shape(), {x}, {result});
  } else {
    forEachRun({x.size()}, {{1}}, [&](const Run& run) {
      for (int64_t i = 0; i < run.length; ++i) convertElement(x, result, run.at(0, i), saturate);
    });
  }
  return result;
}

}  // namespace kiln::reference
