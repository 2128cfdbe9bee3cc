// A flag or a record decides a node outright. For the others, a candidate's price is its own estimate plus
// the copies that its layouts would cause before and after it, and on a GPU any launches that a norm would
// then need. It also pays for its rounding error, if the network would otherwise pass its bound. Of
// the plans nearly as fast as the cheapest, the one with the least weights wins.
#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "lib/graph/rewrite.h"
#include "lib/kernel/sum_error.h"
#include "lib/support/error.h"
#include "lib/support/text.h"
#include "passes/graph/selection.h"

namespace kiln {
namespace {

// The share of the estimated time that is given up for a smaller module. Estimates are no finer than this.
constexpr double kTimeForSize = 0.03;

// Of the estimated error that Winograd adds to a network's results, over the bound of its precision.
// Estimates are at least 1.9 times what the benchmarks' networks show, so this leaves room for the direct
// sums.
constexpr double kErrorBudget = 1.25;

struct OpenChoice {
  Node* node;
  std::vector<Candidate> candidates;

  const Candidate& cheapest(double secondsPerByte) const {
    return *std::ranges::min_element(candidates, {}, [&](const Candidate& each) {
      return each.seconds + secondsPerByte * each.weightBytes;
    });
  }
};

void choose(Node& node, const Candidate& candidate) {
  node.choice.impl = candidate.impl->name;
  node.choice.config = candidate.config;
}

/// The order of axes in which each tensor would arrive, and in which it is wanted, as the choices stand.
/// Unlike propagate-layouts it leaves a tensor's order open until a schedule or an endpoint forces one.
class NeighborLayouts {
 public:
  NeighborLayouts(Graph& graph, const Backend& backend) : backend_(backend) {
    forEachGraph(graph, [&](Graph& each) {
      for (const auto& param : each.params) arriving_[param.get()] = {};
      for (const auto& node : each.nodes) passOn(*node);
      for (const Value* result : each.results) wanted_[result] = {};
      for (auto node = each.nodes.rbegin(); node != each.nodes.rend(); ++node) passBack(**node);
    });
  }

  double copySeconds(const Node& node, const Implementation& impl) const {
    const auto priceOf = [&](const Value* value, const Orders& orders, const std::optional<Ints>& own) {
      const auto other = orders.find(value);
      if (!own || other == orders.end()) return 0.0;
      const TensorType type{value->dtype(), value->shape(), Layout::ordered(*own)};
      return type.liesInOrder(other->second) ? 0 : backend_.copySeconds(typical(type.byteSize()));
    };
    return priceOf(node.inputs[0], arriving_, impl.inputOrder(node, 0)) +
           priceOf(node.output(), wanted_, impl.outputLayout(node).order);
  }

 private:
  using Orders = std::unordered_map<const Value*, Ints>;

  static bool sharesLayout(const Node& node, const Value* input) {
    return !node.outputs.empty() && node.regions.empty() && input->rank() == node.output()->rank() &&
           !node.op->layout;
  }

  void passOn(const Node& node) {
    if (const Implementation* impl = backend_.implementationOf(node)) {
      arriving_[node.output()] = impl->outputLayout(node).order;
      return;
    }
    for (const Value* input : node.inputs) {
      if (sharesLayout(node, input) && arriving_.contains(input))
        arriving_.try_emplace(node.output(), arriving_.at(input));
    }
  }

  void passBack(const Node& node) {
    if (const Implementation* impl = backend_.implementationOf(node)) {
      if (const std::optional<Ints> order = impl->inputOrder(node, 0))
        wanted_.try_emplace(node.inputs[0], *order);
      return;
    }
    if (node.op->updates) wanted_.try_emplace(node.inputs[1], Ints{});
    for (const Value* input : node.inputs) {
      // A reduction makes its result too small for its layout to matter.
      if (sharesLayout(node, input) && wanted_.contains(node.output()) &&
          input->shape() == node.output()->shape())
        wanted_.try_emplace(input, wanted_.at(node.output()));
    }
  }

  const Backend& backend_;
  Orders arriving_, wanted_;
};

// A candidate that cannot gather the moments of its result has that read again, which is half a copy.
void priceMoments(Graph& graph, const Backend& backend, std::vector<OpenChoice>& open) {
  const ValueSet measured = collectBackward(graph, [](const Node& node, bool isMeasured) {
    return node.is("moments") || (node.op->pattern == Pattern::Elementwise && isMeasured) ? node.inputs
                                                                                          : Values{};
  });
  for (auto& [node, candidates] : open) {
    if (!measured.contains(node->output())) continue;
    for (Candidate& candidate : candidates) {
      choose(*node, candidate);
      if (!candidate.impl->gathersMoments(*node))
        candidate.seconds += backend.copySeconds(typical(node->output()->type.byteSize()) / 2);
    }
  }
}

// Charges each candidate for the error that it adds to the network's results, beyond what a direct sum would,
// at the lowest price that keeps the cheapest plan within the budget.
void priceErrors(Graph& graph, Precision precision, std::vector<OpenChoice>& open) {
  const auto gains = errorGainsIn(graph);
  std::vector<std::vector<double>> added;
  double unavoidable = 0;
  for (const auto& [node, candidates] : open) {
    const double terms = flopsOf(*node) / 2 / typical(node->output()->type.size());
    const double direct = gains.at(node->output()) * std::pow(errorOfFloatSum(terms), 2);
    unavoidable += direct;
    std::vector<double>& errors = added.emplace_back();
    for (const Candidate& each : candidates) {
      errors.push_back(direct * std::max(std::pow(each.impl->errorGrowth(*node, each.config), 2) - 1, 0.0) +
                       gains.at(node->output()) *
                           std::pow(each.impl->addedRoundingError(*node, each.config), 2));
    }
  }
  const auto addedAt = [&](double price) {
    double total = 0;
    for (size_t i = 0; i < open.size(); ++i) {
      std::pair<double, double> best = {INFINITY, 0};
      for (size_t c = 0; c < added[i].size(); ++c)
        best = std::min(best, {open[i].candidates[c].seconds + price * added[i][c], added[i][c]});
      total += best.second;
    }
    return total;
  };
  // Where even direct sums would pass the budget, Winograd may add as much again.
  const double budget = std::max(std::pow(kErrorBudget * errorBoundOf(precision), 2), unavoidable);
  if (addedAt(0) <= budget) return;
  double low = 1e-12 / budget, high = 1e6 / budget;
  while (high > 1.02 * low) {
    const double middle = std::sqrt(low) * std::sqrt(high);
    (addedAt(middle) <= budget ? high : low) = middle;
  }
  for (size_t i = 0; i < open.size(); ++i) {
    for (size_t c = 0; c < added[i].size(); ++c) open[i].candidates[c].seconds += high * added[i][c];
  }
}

// The highest price on a byte of weights at which the cheapest plan is still fast enough. No choice gives
// up a larger share of the time than it saves of the weights.
double priceOfBytes(const std::vector<OpenChoice>& open) {
  const auto secondsAt = [&](double price) {
    double total = 0;
    for (const OpenChoice& choice : open) total += choice.cheapest(price).seconds;
    return total;
  };
  const double allowed = secondsAt(0) * (1 + kTimeForSize);
  double bytes = 1;
  for (const OpenChoice& choice : open) bytes += choice.cheapest(0).weightBytes;
  double low = 1e-18, high = secondsAt(0) / bytes;
  while (high > 1.02 * low) {
    const double middle = std::sqrt(low * high);
    (secondsAt(middle) <= allowed ? low : high) = middle;
  }
  return low;
}

void requireNodes(Graph& graph, const std::vector<std::string>& names) {
  std::vector<std::string> known;
  forEachGraph(graph, [&](Graph& each) {
    for (const auto& node : each.nodes) known.insert(known.end(), node->origins.begin(), node->origins.end());
  });
  for (const std::string& name : names) {
    if (std::ranges::count(known, name) == 0)
      fail("--keep-fp32: the model has no node '{}'{}", name, suggestion(name, known));
  }
}

// Returns whether a flag or a record has decided the node.
bool obey(Node& node, const std::vector<Candidate>& candidates, std::vector<ForcedImplementation>& flags,
          const SelectionOptions& options, const Target& target) {
  for (ForcedImplementation& flag : flags) {
    const std::optional<Candidate> forced = flag.applyTo(node, candidates, target);
    if (forced) choose(node, *forced);
    if (forced || flag.isGeneric()) return true;
  }
  const bool isTunable = !candidates.empty() && !candidates.front().config.empty();
  const std::optional<Choice> recorded =
      options.recorded && isTunable ? options.recorded(node) : std::nullopt;
  if (recorded) node.choice = {recorded->impl, recorded->config, std::move(node.choice.considered)};
  return recorded.has_value();
}

}  // namespace

std::vector<Candidate> candidatesFor(const Node& node, const Backend& backend,
                                     const SelectionOptions& options,
                                     std::vector<Choice::Option>& considered) {
  std::vector<Candidate> candidates;
  for (const Implementation* impl : backend.implementations()) {
    if (impl->op != node.op->name) continue;
    Target target = backend.target;
    if (node.marks.isExact ||
        std::ranges::find_first_of(node.origins, options.keptInFp32) != node.origins.end())
      target.precision = Precision::Fp32;
    const bool empty = node.output()->type.size() == 0 || node.inputs[0]->type.size() == 0;
    Choice::Option& option = considered.emplace_back(
        Choice::Option{impl->name, 0, empty ? "a tensor is empty" : impl->refusal(node, target)});
    if (!option.refusal.empty()) continue;
    const double weightBytes = node.op->weight ? typical(node.inputs[*node.op->weight]->type.byteSize()) : 0;
    option.refusal = "the weights would pass --max-weight-growth";
    for (Config& config : impl->configs(node, backend.target)) {
      const double growth = impl->weightGrowth(node, config);
      if (growth > options.maxWeightGrowth) continue;
      const double seconds = impl->seconds(node, config, backend.target);
      candidates.push_back({impl, std::move(config), seconds, growth * weightBytes});
      if (!option.refusal.empty() || seconds < option.seconds) option = {candidates.back().name(), seconds};
    }
  }
  return candidates;
}

void selectImplementations(Graph& graph, const Backend& backend, const SelectionOptions& options) {
  requireNodes(graph, options.keptInFp32);
  std::vector<ForcedImplementation> flags(options.forced.begin(), options.forced.end());
  std::vector<OpenChoice> open;
  forEachGraph(graph, [&](Graph& each) {
    for (const auto& node : each.nodes) {
      if (!node->choice.impl.empty()) continue;
      std::vector<Candidate> candidates = candidatesFor(*node, backend, options, node->choice.considered);
      if (!obey(*node, candidates, flags, options, backend.target) && !candidates.empty())
        choose(*node, open.emplace_back(OpenChoice{node.get(), std::move(candidates)}).cheapest(0));
    }
  });
  for (const ForcedImplementation& flag : flags) flag.requireApplied(backend);

  const NeighborLayouts layouts(graph, backend);
  for (OpenChoice& choice : open) {
    std::unordered_map<const Implementation*, double> copies;
    for (Candidate& candidate : choice.candidates) {
      if (!copies.contains(candidate.impl))
        copies[candidate.impl] = layouts.copySeconds(*choice.node, *candidate.impl);
      candidate.seconds += copies.at(candidate.impl);
    }
  }
  if (backend.traits.hasCostlyLaunches) priceMoments(graph, backend, open);
  if (!open.empty()) priceErrors(graph, backend.target.precision, open);
  const double price = priceOfBytes(open);
  for (const OpenChoice& choice : open) choose(*choice.node, choice.cheapest(price));
}

}  // namespace kiln
