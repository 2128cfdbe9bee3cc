// Fourier transforms, windows and the mel filter bank. A short transform is a product with its matrix; a long
// one of composite length splits into two shorter ones, as Cooley and Tukey do.
#include <numbers>

#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

constexpr int64_t kLongestUnsplit = 512;

struct Complex {
  Val real;
  Val imaginary;  // Undefined where it is zero.

  Complex map(const std::function<Val(Val)>& change) const {
    return {change(real), imaginary.defined() ? change(imaginary) : Val()};
  }
};

Complex multiply(const Complex& a, const Complex& b, const std::function<Val(Val, Val)>& times) {
  if (!a.imaginary.defined()) return b.map([&](Val part) { return times(a.real, part); });
  return {times(a.real, b.real) - times(a.imaginary, b.imaginary),
          times(a.real, b.imaginary) + times(a.imaginary, b.real)};
}

// sin(2 pi turn / period) for whole numbers. Folding into the first quadrant makes the zeros and the
// symmetries exact.
Val sineOfTurn(Val turn, Val period, DType dtype) {
  const Val doubled = turn % period * 2;
  const Val withinHalf = doubled % period;
  const Val sine =
      sin(cast(min(withinHalf, period - withinHalf), dtype) / cast(period, dtype) * std::numbers::pi);
  return select(doubled < period, sine, -sine);
}

// The matrix of e^(±2 pi i j k / length).
Complex rootsOfUnity(GraphBuilder& g, Expr rows, Expr columns, Expr length, bool inverse, DType dtype) {
  const Val quarters = positions(g, rows, 0, 2) * positions(g, columns) * 4;
  const Val period = number(g, 4 * length);
  const Val sine = sineOfTurn(quarters, period, dtype);
  return {sineOfTurn(quarters + number(g, length), period, dtype), inverse ? sine : -sine};
}

// A factor near the square root of a long length, or 1.
int64_t splitOf(Expr length) {
  if (!length.isConst() || length.value() <= kLongestUnsplit) return 1;
  int64_t best = 1;
  for (int64_t factor = 2; factor <= kLongestUnsplit && factor * factor <= length.value(); ++factor) {
    if (length.value() % factor == 0) best = factor;
  }
  return best;
}

// The first `count` terms of the unscaled transform along the last axis.
Complex transform(const Complex& x, Expr count, bool inverse) {
  GraphBuilder& g = x.real.builder();
  const int axis = x.real.rank() - 1;
  const Expr length = x.real.dim(axis);
  const int64_t inner = splitOf(length);
  if (inner == 1)
    return multiply(x, rootsOfUnity(g, length, count, length, inverse, x.real.dtype()), multiplyMatrices);
  const Expr outer = length / inner;
  const Complex columns = transform(
      x.map([&](Val part) { return swapLastAxes(splitAxis(part, axis, {outer, inner})); }), outer, inverse);
  const Complex turned = multiply(columns, rootsOfUnity(g, inner, outer, length, inverse, x.real.dtype()),
                                  [](Val a, Val b) { return a * b; });
  return transform(turned.map(swapLastAxes), inner, inverse).map([&](Val part) {
    return sliceAxis(mergeAxes(swapLastAxes(part), axis, axis + 2), axis, 0, count);
  });
}

// ONNX keeps the parts on a last axis of size 1 or 2.
Complex partsOf(Call& call, Val x) {
  const int last = x.rank() - 1;
  if (call.constantInts(call.g.dim(x.dim(last)), "whether the signal is complex")[0] == 1)
    return {pick(x, last, 0)};
  x = expectShape(x, withDim(x.shape(), last, 2), "a complex signal");
  return {pick(x, last, 0), pick(x, last, 1)};
}

// The inverse of a one-sided spectrum: each term but the first and the middle stands for its mirror too.
Val inverseOfOneSided(const Complex& spectrum, Expr length) {
  GraphBuilder& g = spectrum.real.builder();
  const Val twice = positions(g, length) * 2;
  const Val size = number(g, length);
  const Val copies = cast(twice <= size, DType::I64) + cast((twice > 0) & (twice < size), DType::I64);
  return transform(spectrum.map([&](Val part) { return part * cast(copies, part.dtype()); }), length, true)
      .real;
}

Outputs dft(Call& call) {
  const Val x = promoted(call.inputOfRank(0, 2));
  const int64_t given = call.opset < 20 ? call.integer("axis", 1)
                        : call.has(2)   ? call.constantInts(call.scalar(2), "the axis")[0]
                                        : -2;
  const int64_t axis = normalizedAxis(given, x.rank());
  const int last = x.rank() - 2;
  if (axis > last) fail("the last axis holds the real and imaginary parts, and cannot be transformed");
  const bool inverse = call.flag("inverse");
  const bool oneSided = call.flag("onesided");
  const Expr length = call.has(1)           ? call.countIn(call.input(1))
                      : inverse && oneSided ? max(2 * x.dim(axis) - 2, 0)
                                            : x.dim(axis);
  const Complex signal = partsOf(call, x).map(
      [&](Val part) { return padAxis(moveAxis(part, axis, last), last, 0, length - x.dim(axis)); });
  Val y;
  if (inverse && oneSided) {
    y = unsqueeze(inverseOfOneSided(signal, length), last + 1);
  } else {
    const Complex spectrum = transform(signal, oneSided ? length / 2 + 1 : length, inverse);
    y = stack({spectrum.real, spectrum.imaginary}, last + 1);
  }
  return cast(moveAxis(inverse ? y / number(call.g, length, y.dtype()) : y, last, axis),
              call.input(0).dtype());
}

Outputs stft(Call& call) {
  const Val given = promoted(call.inputOfRank(0, 2, 3));
  const Val x = given.rank() == 2 ? unsqueeze(given, 2) : given;
  const Expr step = call.countIn(call.input(1));
  const Expr length = call.has(3)   ? call.countIn(call.input(3))
                      : call.has(2) ? call.input(2, 1).dim(0)
                                    : x.dim(1);
  call.g.require(step > 0 && length <= x.dim(1), "cannot cut frames of {} at steps of {} from {} samples",
                 {length, step, x.dim(1)});
  const Expr count = (x.dim(1) - length) / step + 1;
  Val frames = take(x, positions(call.g, count, 0, 2) * number(call.g, step) + positions(call.g, length), 1);
  if (call.has(2))
    frames = frames * unsqueeze(promoted(expectShape(call.input(2), {length}, "the window")), 1);
  const Complex spectrum =
      transform(partsOf(call, frames), call.flag("onesided", true) ? length / 2 + 1 : length, false);
  return cast(stack({spectrum.real, spectrum.imaginary}, 3), call.input(0).dtype());
}

// a - b cos(t) + c cos(2t), where a - b + c is `edge`, in s = sin(t / 2) so that the edges do not cancel.
std::function<Outputs(Call&)> cosineWindow(double edge, double b, double c) {
  return [=](Call& call) {
    const DType to = call.dtype("output_datatype", DType::F32);
    const Expr size = call.countIn(call.input(0));
    const Expr period = call.flag("periodic", true) ? size : size - 1;
    const Val s =
        sineOfTurn(positions(call.g, size), number(call.g, 2 * period), to == DType::F64 ? to : DType::F32);
    return cast(edge + s * s * (2 * b - 8 * c * (1 - s * s)), to);
  };
}

Outputs melWeightMatrix(Call& call) {
  GraphBuilder& g = call.g;
  const Expr filters = call.countIn(call.input(0));
  const Expr length = call.countIn(call.input(1));
  const auto real = [&](int index) { return cast(call.scalar(index), DType::F32); };
  // The mel scale is a multiple of log(1 + hertz / 700), and the multiple cancels.
  const Val low = logOnePlus(real(3) / 700);
  const Val step = (logOnePlus(real(4) / 700) - low) / number(g, filters + 2, DType::F32);
  const auto binOf = [&](double corner) {
    const Val hertz = (exp((positions(g, filters, 0, 1, DType::F32) + corner) * step + low) - 1) * 700;
    return floor(hertz * (real(1) + 1) / real(2));
  };
  const Val bin = positions(g, length / 2 + 1, 0, 2, DType::F32);
  const Val peak = binOf(1);
  const Val foot = select(bin < peak, binOf(0), binOf(2));
  const Val weight =
      select(eq(bin, peak), 1, select(eq(foot, peak), 0, max((bin - foot) / (peak - foot), 0)));
  return cast(weight, call.dtype("output_datatype", DType::F32));
}

Outputs hammingWindow(Call& call) {
  const double alpha = call.opset < 29 ? 25.0 / 46 : call.real("alpha", 0.54F);
  const double beta = call.opset < 29 ? 21.0 / 46 : call.real("beta", 0.46F);
  return cosineWindow(alpha - beta, beta, 0)(call);
}

}  // namespace

OnnxOps signalOps() {
  return {
      {"BlackmanWindow", 17, cosineWindow(0, 0.5, 0.08)},
      {"DFT", 17, dft, "A constant axis. A prime or symbolic length takes quadratic time."},
      {"HammingWindow", 17, hammingWindow},
      {"HannWindow", 17, cosineWindow(0, 0.5, 0)},
      {"MelWeightMatrix", 17, melWeightMatrix},
      {"STFT", 17, stft},
  };
}

}  // namespace kiln::frontend
