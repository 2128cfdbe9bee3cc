// The two losses of the default domain.
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

// `scores` is [batch, classes, ...], and input 1 picks a class at each of the other positions.
Val negativeLogLikelihood(Call& call, Val scores) {
  const Shape shape = joined({scores.dim(0)}, dimsOf(scores, 2));
  const Val labels = cast(expectShape(call.input(1), shape, "the tensor of labels"), DType::I64);
  const Val ignored = call.has("ignore_index") ? eq(labels, number(call.g, call.integer("ignore_index")))
                                               : filled(call.g, DType::Bool, shape, 0);
  const Val classes = select(ignored, 0, labels);
  const Val weights =
      call.has(2) ? take(promoted(call.input(2, 1)), classes, 0) : call.g.scalar(scores.dtype(), 1);
  Val loss = select(ignored, 0, -squeeze(takeAlong(scores, unsqueeze(classes, 1), 1), {1}) * weights);
  const auto total = [](Val x) { return reshape(sum(x, firstAxes(x.rank())), {}); };
  const std::string reduction = call.choice("reduction", {"mean", "sum", "none"});
  if (reduction != "none") loss = total(loss);
  return cast(reduction == "mean" ? loss / total(select(ignored, 0, weights)) : loss, call.input(0).dtype());
}

Outputs softmaxCrossEntropy(Call& call) {
  const Val scores = softmax(promoted(call.inputOfRank(0, 2)), {1}, true);
  return Vals{negativeLogLikelihood(call, scores), cast(scores, call.input(0).dtype())};
}

}  // namespace

OnnxOps lossOps() {
  return {
      {"NegativeLogLikelihoodLoss", 12,
       [](Call& call) { return negativeLogLikelihood(call, promoted(call.inputOfRank(0, 2))); }},
      {"SoftmaxCrossEntropyLoss", 12, softmaxCrossEntropy},
  };
}

}  // namespace kiln::frontend
