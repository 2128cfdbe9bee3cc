#include "lib/onnx/ops/heads.h"

namespace kiln::frontend {

Val splitHeads(Val x, Expr heads) {
  return transpose(splitAxis(x, 2, {heads, x.dim(2) / heads}), {0, 2, 1, 3});
}

Val mergeHeads(Val x) { return mergeAxes(transpose(x, {0, 2, 1, 3}), 2, 4); }

Val repeatHeads(Val x, Expr heads) {
  if (x.dim(1) == heads) return x;
  x.builder().require(eq(heads % x.dim(1), 0), "{} query heads cannot share {} key heads", {heads, x.dim(1)});
  const Val spaced = unsqueeze(x, 2);
  return reshape(broadcast(spaced, withDim(spaced.shape(), 2, heads / x.dim(1))),
                 withDim(x.shape(), 1, heads));
}

Val scaledScores(Val products, Val query, std::optional<double> scale) {
  return scale ? products * *scale
               : products * (1 / sqrt(number(query.builder(), query.dim(3), query.dtype())));
}

Val softCapped(Val scores, double cap) { return cap > 0 ? tanh(scores / cap) * cap : scores; }

Val rotateHeads(Val x, Val cosines, Val sines, bool interleaved) {
  const Expr count = cosines.dim(2);
  x.builder().require(2 * count <= x.dim(3), "cannot rotate {} of a head's {} elements",
                      {2 * count, x.dim(3)});
  const int pairAxis = interleaved ? 4 : 3;
  const Val pairs = splitAxis(sliceAxis(x, 3, 0, 2 * count), 3, withDim({count, count}, pairAxis - 3, 2));
  const Val a = pick(pairs, pairAxis, 0);
  const Val b = pick(pairs, pairAxis, 1);
  const Val cosine = unsqueeze(cast(cosines, x.dtype()), 1);
  const Val sine = unsqueeze(cast(sines, x.dtype()), 1);
  const Val rotated = mergeAxes(stack({cosine * a - sine * b, sine * a + cosine * b}, pairAxis), 3, 5);
  return concat({rotated, sliceAxis(x, 3, 2 * count, x.dim(3) - 2 * count)}, 3);
}

}  // namespace kiln::frontend
