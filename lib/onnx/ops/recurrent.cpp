// RNN, GRU and LSTM. All inputs are multiplied by W at once; a loop then walks through time.
#include "lib/onnx/ops/families.h"
#include "lib/onnx/ops/loops.h"

namespace kiln::frontend {
namespace {

// W or R: floats as [gates * hidden, inputs] or, with a scale, bytes as [inputs, gates * hidden].
struct Weight : Quantized {
  // Some columns of the product. Before bytes, `x` is quantized too.
  Val times(Val x, Expr first, Expr count) const {
    if (!scale.defined()) return matmul(x, swapLastAxes(sliceAxis(values, 0, first, count)));
    KILN_CHECK(first == 0 && count == values.dim(1));
    return realProduct(quantizedDynamically(x), *this);
  }
  Weight broughtInto(Region& body) const {
    return {{body.bring(values), body.bring(scale), body.bring(zeroPoint)}};
  }
};

// What one direction's cell needs, as values of the loop's body.
struct Cell {
  Val input;  // [batch, gates * hidden]: this step's x W + biases.
  Weight recurrence;
  Val extra;  // A GRU's recurrent bias for its last gate, or an LSTM's peepholes.
  Expr hidden;
  std::vector<Activation> activations;
  std::optional<double> clip;
  bool variant;  // linear_before_reset, or input_forget.

  Val gate(Val gates, int index) const { return sliceAxis(gates, gates.rank() - 1, hidden * index, hidden); }
  Val recur(Val h, int first, int count) const { return recurrence.times(h, hidden * first, hidden * count); }
  Val activate(int index, Val x) const { return activations[index](clip ? clamp(x, -*clip, *clip) : x); }
};

Vals rnnStep(const Cell& cell, const Vals& state) {
  return {cell.activate(0, cell.input + cell.recur(state[0], 0, 1))};
}

Vals gruStep(const Cell& cell, const Vals& state) {
  const Val h = state[0];
  const Val recurrent = cell.recur(h, 0, cell.variant ? 3 : 2);
  const Val update = cell.activate(0, cell.gate(cell.input, 0) + cell.gate(recurrent, 0));
  const Val reset = cell.activate(0, cell.gate(cell.input, 1) + cell.gate(recurrent, 1));
  const Val memory = cell.variant ? reset * (cell.gate(recurrent, 2) + cell.extra)
                                  : cell.recur(reset * h, 2, 1) + cell.extra;
  return {(1 - update) * cell.activate(1, cell.gate(cell.input, 2) + memory) + update * h};
}

Vals lstmStep(const Cell& cell, const Vals& state) {
  const Val gates = cell.recur(state[0], 0, 4) + cell.input;
  const auto gate = [&](int index, Val c) {
    const Val sum = cell.gate(gates, index);
    return cell.activate(0, cell.extra.defined() ? sum + cell.gate(cell.extra, index) * c : sum);
  };
  const Val input = gate(0, state[1]);
  const Val forget = cell.variant ? 1 - input : gate(2, state[1]);
  const Val c = forget * state[1] + input * cell.activate(1, cell.gate(gates, 3));
  return {gate(1, c) * cell.activations[2](c), c};
}

struct Kind {
  int gates, states;
  Names activations;
  std::string_view variant;
  Vals (*step)(const Cell&, const Vals&);
  bool isQuantized = false;
};

class Layer {
 public:
  Layer(Call& call, Kind kind)
      : call_(call),
        kind_(std::move(kind)),
        batchFirst_(call.flag("layout")),
        direction_(call.choice("direction", {"forward", "reverse", "bidirectional"})),
        directions_(direction_ == "bidirectional" ? 2 : 1),
        x_(swapIfBatchFirst(promoted(call.input(0, 3)))),
        hidden_(call.has("hidden_size") ? call.positive("hidden_size")
                                        : call.input(2, 3).dim(kind_.isQuantized ? 1 : 2)),
        alphas_(call.reals("activation_alpha", Reals())),
        betas_(call.reals("activation_beta", Reals())) {
    if (call.opset < 7 && !kind_.isQuantized) call.ignore("output_sequence");
    if (call.has(4))
      lengths_ = unsqueeze(cast(expectShape(call.input(4), {x_.dim(1)}, "sequence_lens"), DType::I64), 1);
  }

  // Y, and then the last states.
  Vals run() {
    std::vector<Vals> byOutput(1 + kind_.states);
    for (int direction = 0; direction < directions_; ++direction) {
      const Vals results = runDirection(direction);
      byOutput[0].push_back(results.back());
      for (int i = 0; i < kind_.states; ++i) byOutput[i + 1].push_back(results[i]);
    }
    Vals outputs = {moveAxis(stack(byOutput[0], 1), 2, batchFirst_ ? 0 : 2)};
    for (int i = 1; i <= kind_.states; ++i) outputs.push_back(swapIfBatchFirst(stack(byOutput[i], 0)));
    for (Val& output : outputs) output = cast(output, call_.input(0).dtype());
    return outputs;
  }

 private:
  Val swapIfBatchFirst(Val x) const { return batchFirst_ ? transpose(x, {1, 0, 2}) : x; }

  Val parameter(int index, int direction, const Shape& shape, const std::string& name) const {
    return promoted(pick(expectShape(call_.input(index), joined({directions_}, shape), name), 0, direction));
  }

  Weight weight(int index, int direction, Expr inputs, const std::string& name) const {
    const Expr width = hidden_ * kind_.gates;
    if (!kind_.isQuantized) return {{parameter(index, direction, {width, inputs}, name)}};
    const auto ofColumns = [&](int at) {
      return parameter(at, direction, call_.input(at).rank() == 2 ? Shape{width} : Shape{},
                       name + "'s scale or zero point");
    };
    return {{parameter(index, direction, {inputs, width}, name), ofColumns(6 + 2 * index),
             ofColumns(7 + 2 * index)}};
  }

  Vals initialState(int direction) const {
    const Shape shape = {directions_, x_.dim(1), hidden_};
    Vals state;
    for (int index = 5; index < 5 + kind_.states; ++index) {
      const Val all = call_.has(index) ? swapIfBatchFirst(promoted(call_.input(index, 3)))
                                       : filled(call_.g, x_.dtype(), shape, 0);
      const Val given = pick(expectShape(all, shape, "the initial state"), 0, direction);
      // An empty sequence ends in the zero state, as in ONNX Runtime. The specification does not say.
      state.push_back(lengths_.defined() ? select(lengths_ > 0, given, 0) : given);
    }
    return state;
  }

  // Its `input` holds every step.
  Cell cellFor(int direction) {
    const Expr width = hidden_ * kind_.gates;
    Cell cell{.input = weight(1, direction, x_.dim(2), "W").times(x_, 0, width),
              .recurrence = weight(2, direction, hidden_, "R"),
              .hidden = hidden_,
              .clip = call_.has("clip") ? std::optional(call_.real("clip")) : std::nullopt,
              .variant = !kind_.variant.empty() && call_.flag(kind_.variant)};
    const Val biases = call_.has(3) ? parameter(3, direction, {2 * width}, "B")
                                    : filled(call_.g, x_.dtype(), {2 * width}, 0);
    Val recurrentBias = sliceAxis(biases, 0, width, width);
    if (kind_.step == gruStep) {
      cell.extra = cell.gate(recurrentBias, 2);
      recurrentBias = padAxis(sliceAxis(recurrentBias, 0, 0, 2 * hidden_), 0, 0, hidden_);
    } else if (kind_.step == lstmStep && call_.has(7)) {
      cell.extra = parameter(7, direction, {3 * hidden_}, "P");
    }
    cell.input = cell.input + (sliceAxis(biases, 0, 0, width) + recurrentBias);
    const size_t count = kind_.activations.size();
    const Names names = call_.texts("activations", joined(kind_.activations, kind_.activations));
    if (names.size() < count * directions_)
      fail("there are {} activations, but {} are needed", names.size(), count * directions_);
    for (size_t i = 0; i < count; ++i)
      cell.activations.push_back(namedActivation(names[direction * count + i], alphas_, betas_));
    return cell;
  }

  // The last states, and then every step's output. A step beyond a sequence's length keeps the state.
  Vals runDirection(int direction) {
    const Cell outer = cellFor(direction);
    const bool backwards = direction == 1 || direction_ == "reverse";
    const Expr steps = x_.dim(0);
    const auto trip = [&](Region& body, Expr step, const Vals& state) {
      const Expr time = backwards ? steps - 1 - step : step;
      Cell cell = outer;
      cell.input = pick(body.bring(outer.input), 0, time);
      cell.recurrence = outer.recurrence.broughtInto(body);
      cell.extra = body.bring(outer.extra);
      Vals next = kind_.step(cell, state);
      if (!lengths_.defined()) return joined(next, {next[0]});
      const Val running = number(body.g, time) < body.bring(lengths_);
      const Val output = select(running, next[0], 0);
      for (size_t i = 0; i < next.size(); ++i) next[i] = select(running, next[i], state[i]);
      return joined(next, {output});
    };
    Vals results = repeat(call_.scope.region(), steps, initialState(direction), trip);
    if (backwards) results.back() = reversed(results.back(), 0);
    return results;
  }

  Call& call_;
  Kind kind_;
  bool batchFirst_;
  std::string direction_;
  int directions_;
  Val x_;  // [time, batch, features]
  Expr hidden_;
  Reals alphas_, betas_;
  Val lengths_;  // [batch, 1]
};

std::function<Outputs(Call&)> layer(const Kind& kind) {
  return [=](Call& call) { return Layer(call, kind).run(); };
}

}  // namespace

OnnxOps recurrentOps() {
  return {
      {"GRU", 1, layer({3, 1, {"Sigmoid", "Tanh"}, "linear_before_reset", gruStep})},
      {"LSTM", 1, layer({4, 2, {"Sigmoid", "Tanh", "Tanh"}, "input_forget", lstmStep})},
      {"RNN", 1, layer({1, 1, {"Tanh"}, "", rnnStep})},
      {"com.microsoft.DynamicQuantizeLSTM", 1,
       layer({4, 2, {"Sigmoid", "Tanh", "Tanh"}, "input_forget", lstmStep, true})},
  };
}

}  // namespace kiln::frontend
