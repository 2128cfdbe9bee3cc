// Convolutions, and the windows that they share with pools.
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

std::string autoPadOf(Call& call) {
  if (call.text("auto_pad", "").empty()) return "NOTSET";
  return call.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
}

Window stepsOf(Call& call, const Ints& kernel) {
  return {kernel, call.intsFrom("strides", kernel.size(), 1), call.intsFrom("dilations", kernel.size(), 1)};
}

Expr reachOf(const Window& window, size_t axis) {
  return (Expr(window.filter[axis]) - 1) * window.dilations[axis] + 1;
}

Outputs conv(Call& call) { return addBias(convolve(call, call.input(0), call.input(1)), call.optional(2)); }

Outputs convTransposeOp(Call& call) {
  const Val weight = call.inputOfRank(1, 3);
  const Val x = call.input(0, weight.rank());
  Window window = stepsOf(call, kernelOf(call, weight));
  const size_t rank = window.filter.size();
  const std::string autoPad = autoPadOf(call);
  const Ints pads = call.intsFrom("pads", 2 * rank, 0);
  const Ints extra = call.intsFrom("output_padding", rank, 0);
  const Ints wanted = call.ints("output_shape", Ints());
  if (!wanted.empty() && wanted.size() != rank && wanted.size() != rank + 2) {
    fail("output_shape has {} sizes for {} axes", wanted.size(), rank);
  }
  for (size_t axis = 0; axis < rank; ++axis) {
    const Expr full = (x.dim(axis + 2) - 1) * window.strides[axis] + reachOf(window, axis) + extra[axis];
    if (wanted.empty() && !autoPad.starts_with("SAME")) {
      window.pads.emplace_back(pads[axis]);
      window.size.push_back(full - pads[axis] - pads[axis + rank]);
      continue;
    }
    const Expr size =
        wanted.empty() ? x.dim(axis + 2) * window.strides[axis] : wanted[wanted.size() - rank + axis];
    // Under SAME a kernel shorter than its stride has negative padding. An output_shape only extends the far
    // end.
    const Expr total = wanted.empty() ? full - size : max(full - size, 0);
    window.pads.push_back(autoPad == "SAME_UPPER" ? total / 2 : total - total / 2);
    window.size.push_back(size);
  }
  return addBias(convTranspose(x, weight, window, call.positive("group", 1)), call.optional(2));
}

// Each block adds its elements to the image. The padding is cut off afterwards.
Outputs col2Im(Call& call) {
  const Val columns = call.input(0, 3);
  const Shape image = call.countsIn(call.input(1));
  const Shape block = call.countsIn(call.input(2));
  const auto rank = std::ssize(image);
  if (rank == 0 || block.size() != image.size()) fail("image_shape and block_shape must be equally long");
  const Ints strides = call.intsFrom("strides", rank, 1);
  const Ints dilations = call.intsFrom("dilations", rank, 1);
  const Ints pads = call.intsFrom("pads", 2 * rank, 0);
  GraphBuilder& g = call.g;
  Shape counts;
  Vals targets;
  Shape padded = {columns.dim(0), columns.dim(1) / product(block)};
  for (int64_t axis = 0; axis < rank; ++axis) {
    padded.push_back(image[axis] + pads[axis] + pads[axis + rank]);
    counts.push_back(max((padded.back() - (block[axis] - 1) * dilations[axis] - 1) / strides[axis] + 1, 0));
    const Val tap = positions(g, block[axis], axis, 2 * rank) * dilations[axis];
    targets.push_back(tap + positions(g, counts[axis], axis, rank) * strides[axis]);
  }
  const Val blocks = reshape(columns, joined(joined({padded[0], padded[1]}, block), counts));
  Val result = scatter(filled(g, columns.dtype(), padded, 0), blocks, targets,
                       joined({0, 1}, Ints(rank, kIndexed)), Reducer::Sum);
  for (int64_t axis = 0; axis < rank; ++axis) result = sliceAxis(result, axis + 2, pads[axis], image[axis]);
  return result;
}

}  // namespace

PaddedWindow windowOf(Call& call, const Shape& input, const Ints& kernel, bool ceilMode) {
  if (input.size() != kernel.size())
    fail("the kernel has {} axes, but the input has {} spatial ones", kernel.size(), input.size());
  PaddedWindow window{stepsOf(call, kernel)};
  const std::string autoPad = autoPadOf(call);
  const Ints pads = call.intsFrom("pads", 2 * kernel.size(), 0);
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    const Expr stride = window.strides[axis];
    Expr before = autoPad == "VALID" ? 0 : pads[axis];
    Expr after = autoPad == "VALID" ? 0 : pads[axis + kernel.size()];
    const Expr slack = input[axis] + before + after - reachOf(window, axis);
    // In ceil mode, no window may start in the padding at the far end.
    Expr size = ceilMode ? min(ceilDiv(slack, stride) + 1, ceilDiv(input[axis] + before, stride))
                         : slack / stride + 1;
    if (autoPad.starts_with("SAME")) {
      size = ceilDiv(input[axis], stride);
      const Expr total = max((size - 1) * stride + reachOf(window, axis) - input[axis], 0);
      before = autoPad == "SAME_UPPER" ? total / 2 : total - total / 2;
      after = total - before;
    }
    window.pads.push_back(abbreviated(before));
    window.endPads.push_back(abbreviated(after));
    window.size.push_back(abbreviated(size));
  }
  return window;
}

Val tapPositions(GraphBuilder& g, const Window& window, int axis) {
  const Val output = positions(g, window.size[axis], axis, int64_t{2} * window.rank()) * window.strides[axis];
  const Val tap = positions(g, window.filter[axis], axis, window.rank()) * window.dilations[axis];
  return output + tap - number(g, window.pads[axis]);
}

Ints kernelOf(Call& call, Val weight) {
  if (weight.rank() < 3) fail("the weight has shape {}, but needs rank 3 or more", toString(weight.shape()));
  if (call.has("kernel_shape")) return call.intsFrom("kernel_shape", weight.rank() - 2, 1);
  if (!isStatic(dimsOf(weight, 2))) call.needConstant(weight, "the size of the kernel");
  return toInts(dimsOf(weight, 2));
}

Val convolve(Call& call, Val x, Val weight) {
  const Window window = windowOf(call, dimsOf(x, 2), kernelOf(call, weight));
  return ops::conv(x, weight, window, call.positive("group", 1));
}

Val addBias(Val x, Val bias) {
  return bias.defined() ? x + alongAxis(expectShape(bias, {x.dim(1)}, "the bias"), 1, x.rank()) : x;
}

OnnxOps convolutionOps() {
  return {
      {"Col2Im", 18, col2Im},
      {"Conv", 1, conv, "Any rank."},
      {"ConvTranspose", 1, convTransposeOp, "Any rank."},
  };
}

}  // namespace kiln::frontend
