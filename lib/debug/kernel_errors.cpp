#include "lib/debug/kernel_errors.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <set>

#include "lib/reference/evaluator.h"
#include "lib/reference/strided.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

/// Null for a name that several values share.
using ValuesByName = std::unordered_map<std::string, const Value*>;

void collectNames(const Graph& graph, ValuesByName& values) {
  for (const auto& node : graph.nodes) {
    for (const Graph& region : node->regions) collectNames(region, values);
    for (const auto& output : node->outputs) {
      const auto [entry, isNew] = values.try_emplace(output->name, output.get());
      if (!isNew || output->name.empty()) entry->second = nullptr;
    }
  }
}

Ints indexOf(int64_t position, const Ints& shape) {
  Ints index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; position /= shape[axis]) index[axis] = position % shape[axis];
  return index;
}

/// One result of one kernel.
struct Probe {
  int kernel;
  const Value* twin;  ///< In the imported graph.
  DType stored;       ///< Narrower than the twin's, where --precision allows.
  int storage;
  int64_t offset;
  Layout layout;  ///< With static sizes.
  /// The storage after each run of the kernel, and how many kernels had run by then.
  std::deque<std::pair<Tensor, int64_t>> snapshots;

  /// Empty if the storage cannot hold that shape, as when a size that depends on data came out differently.
  std::optional<Tensor> unpack(const Tensor& bytes, const Ints& shape) const {
    const Ints strides = toInts(TensorType{stored, toShape(shape), layout}.strides());
    const int width = bytesOf(stored);
    Tensor tensor(stored, shape);
    for (int64_t i = 0; i < tensor.size(); ++i) {
      int64_t at = offset;
      for (int64_t axis = tensor.rank() - 1, rest = i; axis >= 0; rest /= shape[axis--])
        at += rest % shape[axis] * strides[axis] * width;
      if (at + width > bytes.size()) return std::nullopt;
      std::memcpy(tensor.bytes() + i * width, bytes.bytes() + at, width);
    }
    return stored == twin->dtype() ? tensor : reference::converted(tensor, twin->dtype());
  }
};

void locateErrors(KernelError& found, const Tensor& expected) {
  const auto elementAt = [&](int64_t i) {
    return WrongElement{indexOf(i, expected.shape()), found.actual.getDouble(i), expected.getDouble(i)};
  };
  int64_t worst = 0;
  double largest = 0;
  for (int64_t i = 0; i < expected.size(); ++i) {
    const double got = found.actual.getDouble(i);
    const double want = expected.getDouble(i);
    if (!std::isfinite(got) && std::isfinite(want) && !found.firstNonFinite)
      found.firstNonFinite = elementAt(i);
    const double distance = std::isnan(got) != std::isnan(want) ? INFINITY : std::abs(got - want);
    if (distance > largest) std::tie(worst, largest) = std::pair(i, distance);
  }
  found.worst = elementAt(worst);
}

bool containsQuantize(const Node& group) {
  return std::ranges::any_of(group.regions[0].nodes, [](const auto& node) { return node->is("quantize"); });
}

// Where the unrounded `steps` lie at a tie, to within what F32 can tell, the integer on either side is right.
Tensor withTiesAs(const Tensor& actual, const Tensor& expected, const Tensor& steps) {
  constexpr double kNear = 1e-3;
  Tensor result(expected.dtype(), expected.shape());
  for (int64_t i = 0; i < result.size(); ++i) {
    const double exact = steps.getDouble(i);
    const double otherSide = std::nearbyint(exact) > exact ? -1 : 1;
    const bool isTie = std::fabs(exact - std::floor(exact) - 0.5) < kNear;
    const bool tipped = isTie && actual.getDouble(i) - expected.getDouble(i) == otherSide;
    result.setInt(i, (tipped ? actual : expected).getInt(i));
  }
  return result;
}

class KernelMeter {
 public:
  KernelMeter(const Graph& imported, const Compilation& compiled, const std::vector<Tensor>& inputs)
      : imported_(imported), compiled_(compiled), inputs_(inputs) {
    collectNames(imported, byName_);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Shape& shape = compiled.model.graph.params[i]->shape();
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (!shape[axis].isConst()) sizes_[shape[axis]] = inputs[i].shape().at(axis);
      }
    }
    for (const Endpoint& output : compiled.plan.outputs) {
      if (output.continues && !output.continues->spare.isConst()) sizes_[output.continues->spare] = 0;
    }
    for (int kernel = 0; kernel < std::ssize(compiled.sites); ++kernel) addProbes(kernel);
  }

  void record(Module& module) {
    int64_t kernelsRun = 0;
    Inference(module, inputs_).observe([&](int kernel) {
      ++kernelsRun;
      for (Probe& probe : probes_) {
        if (probe.kernel == kernel)
          probe.snapshots.emplace_back(module.readStorage(probe.storage), kernelsRun);
      }
    });
  }

  std::vector<KernelError> compare() {
    const auto observer = [&](const Value& value, Tensor& expected) {
      if (const auto found = steps_.find(&value); found != steps_.end()) found->second = expected;
      for (Probe& probe : probes_) {
        if (probe.twin == &value && expected.size() > 0 && !probe.snapshots.empty()) check(probe, expected);
      }
    };
    try {
      evaluate(imported_, inputs_, {.observer = observer});
    } catch (const UserError&) {
      // A kernel's wrong index or size stopped the evaluator, after that kernel had been measured.
      if (errors_.empty()) throw;
    }
    std::vector<KernelError> inOrder;
    for (auto& entry : errors_) inOrder.push_back(std::move(entry.second));
    return inOrder;
  }

 private:
  const Value* twinOf(const Value* value) const {
    const Values& results = compiled_.model.graph.results;
    if (const auto result = std::ranges::find(results, value); result != results.end())
      return imported_.results[result - results.begin()];
    const auto named = byName_.find(value->name);
    return named == byName_.end() ? nullptr : named->second;
  }

  void addProbes(int kernel) {
    const KernelSite& site = compiled_.sites[kernel];
    kernelOf_[site.group] = kernel;
    for (int i = 0; i < std::ssize(site.outputs); ++i) {
      const Value* output = site.group->output(i);
      const Value* twin = twinOf(output);
      Layout layout = output->type.layout;
      for (Expr& dim : layout.enclosing) dim = substitute(dim, sizes_);
      const Expr offset = substitute(site.outputs[i].offset, sizes_);
      if (twin == nullptr || !offset.isConst() || !isStatic(layout.enclosing)) continue;
      probes_.push_back({kernel, twin, output->dtype(), site.outputs[i].storage, offset.value(), layout});
      probed_.insert(output);
      if (const Node* rounding = twin->producedBy("quantize")) steps_.try_emplace(rounding->inputs[0]);
    }
  }

  void collectUnseen(const Node& node, std::set<int>& kernels) const {
    for (const Value* input : node.inputs) {
      const auto producer = kernelOf_.find(input->producer);
      if (producer != kernelOf_.end() && !probed_.contains(input) && kernels.insert(producer->second).second)
        collectUnseen(*input->producer, kernels);
    }
  }

  void check(Probe& probe, Tensor& expected) {
    const auto [bytes, time] = std::move(probe.snapshots.front());
    probe.snapshots.pop_front();
    const std::optional<Tensor> actual = probe.unpack(bytes, expected.shape());
    if (!actual) return;
    if (const Node* rounding = probe.twin->producedBy("quantize")) {
      const Tensor& steps = steps_.at(rounding->inputs[0]);
      if (steps.shape() == expected.shape()) expected = withTiesAs(*actual, expected, steps);
    }
    const Node& group = *compiled_.sites[probe.kernel].group;
    std::set<int> unseen;
    collectUnseen(group, unseen);
    const auto quantizes = [&](int kernel) { return containsQuantize(*compiled_.sites[kernel].group); };
    KernelError found{.kernel = probe.kernel,
                      .tensor = probe.twin->name,
                      .dtype = actual->dtype(),
                      .quantizes = quantizes(probe.kernel) || std::ranges::any_of(unseen, quantizes),
                      .error = relativeError(*actual, expected),
                      .unseen = {unseen.begin(), unseen.end()},
                      .actual = *actual};
    locateErrors(found, expected);
    errors_.emplace(time, std::move(found));
    expected = reference::converted(*actual, expected.dtype());
  }

  const Graph& imported_;
  const Compilation& compiled_;
  const std::vector<Tensor>& inputs_;
  ValuesByName byName_;
  Substitution sizes_;
  std::unordered_map<const Node*, int> kernelOf_;
  std::set<const Value*> probed_;
  std::unordered_map<const Value*, Tensor> steps_;  ///< What each probed `quantize` last rounded.
  std::deque<Probe> probes_;
  std::multimap<int64_t, KernelError> errors_;
};

}  // namespace

std::vector<KernelError> measureKernels(const Graph& imported, const Compilation& compiled, Module& module,
                                        const std::vector<Tensor>& inputs) {
  KernelMeter meter(imported, compiled, inputs);
  meter.record(module);
  return meter.compare();
}

}  // namespace kiln
