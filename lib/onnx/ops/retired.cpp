// Experimental ops that ONNX dropped at opset 10. Early model zoos and Core ML's converter hold them.
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

Outputs imageScaler(Call& call) {
  const Val x = call.inputOfRank(0, 2);
  const Val y = x * call.real("scale", 1);
  const Reals bias = call.reals("bias", Reals());
  return bias.empty() ? y
                      : addBias(y, call.g.constant(Tensor::ofDoubles(x.dtype(), {std::ssize(bias)}, bias)));
}

Outputs crop(Call& call) {
  Val x = call.input(0, 4);
  const Ints border = call.intsFrom("border", 4, 0);  // Left, top, right, bottom.
  const bool hasSize = !call.ints("scale", Ints()).empty();
  for (const int axis : {2, 3}) {
    const Expr start = border[3 - axis];
    const Expr size =
        hasSize ? call.intsFrom("scale", 2, 0)[axis - 2] : x.dim(axis) - start - border[5 - axis];
    call.g.require(size >= 0 && start + size <= x.dim(axis), "cannot crop {} elements after {} from {}",
                   {size, start, x.dim(axis)});
    x = sliceAxis(x, axis, start, size);
  }
  return x;
}

// Recurrent layers still know these by name.
std::function<Outputs(Call&)> activation(const char* name) {
  return [=](Call& call) {
    Reals alphas, betas;
    if (call.has("alpha")) alphas.push_back(call.real("alpha"));
    if (call.has("beta")) betas.push_back(call.real("beta"));
    return namedActivation(name, alphas, betas)(call.input(0));
  };
}

Outputs parametricSoftplus(Call& call) {
  Reals none;
  const Val curve = namedActivation("softplus", none, none)(call.input(0) * call.real("beta"));
  return curve * call.real("alpha");
}

}  // namespace

OnnxOps retiredOps() {
  return {
      {"Affine", 1, activation("affine")},
      {"Crop", 1, crop},
      {"ImageScaler", 1, imageScaler},
      {"ParametricSoftplus", 1, parametricSoftplus},
      {"Scale", 1, [](Call& call) { return call.input(0) * call.real("scale", 1); }},
      {"ScaledTanh", 1, activation("scaledtanh")},
  };
}

}  // namespace kiln::frontend
