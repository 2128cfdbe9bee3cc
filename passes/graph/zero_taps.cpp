#include "passes/graph/zero_taps.h"

#include "lib/graph/ops.h"
#include "lib/graph/real_taps.h"
#include "lib/reference/evaluator.h"

namespace kiln {

void noteZeroTaps(Val conv, const std::function<Val(Val)>& rewrite, const Shape& shape,
                  const std::optional<Tensor>& earlier) {
  Graph scratch;
  GraphBuilder g(scratch);
  const Val real = earlier ? g.constant(*earlier) : g.scalar(DType::Bool, 1);
  scratch.results = {rewrite(ops::broadcast(real, shape)).value()};
  setRealTaps(*conv->producer, evaluate(scratch, {})[0]);
}

}  // namespace kiln
