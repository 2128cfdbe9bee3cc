#include <algorithm>
#include <charconv>

#include "lib/graph/rewrite.h"
#include "lib/support/error.h"
#include "lib/support/text.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

/// One --force-impl.
struct Wish {
  std::string text, name;
  Config knobs;
  bool granted = false;
  std::string obstacle;

  explicit Wish(const std::string& flag) : text(flag), name(flag.substr(0, flag.find(':'))) {
    if (name == flag) return;
    for (const std::string& setting : split(flag.substr(name.size() + 1), ',')) {
      const std::vector<std::string> sides = split(setting, '=');
      const char* end = sides.back().data() + sides.back().size();
      const auto parsed = std::from_chars(sides.back().data(), end, knobs[sides[0]]);
      if (sides.size() != 2 || parsed.ec != std::errc() || parsed.ptr != end) {
        fail("--force-impl {}: write knobs as NAME:KNOB=NUMBER,KNOB=NUMBER", flag);
      }
    }
  }

  bool names(const std::string& impl) const {
    return ("." + impl + ".").find("." + name + ".") != std::string::npos;
  }
  int64_t knobsMissed(const Config& config) const {
    return std::ranges::count_if(knobs, [&](const auto& knob) {
      return !config.contains(knob.first) || config.at(knob.first) != knob.second;
    });
  }
};

struct Candidate {
  const Implementation* impl;
  Config config;
  double seconds;

  std::string name() const { return impl->name + impl->variant(config); }
};

class Selector {
 public:
  Selector(const Backend& backend, const SelectionOptions& options)
      : backend_(backend), options_(options), wishes_(options.forced.begin(), options.forced.end()) {}

  void select(Node& node) {
    const std::vector<Candidate> candidates = candidatesFor(node);
    if (candidates.empty()) return;
    const auto choose = [&](const std::string& impl, const Config& config) {
      node.choice.impl = impl;
      node.choice.config = config;
    };
    for (Wish& wish : wishes_) {
      const std::optional<Candidate> forced = grant(wish, node, candidates);
      if (!forced && wish.name != "generic") continue;
      wish.granted = true;
      return forced ? choose(forced->impl->name, forced->config) : void();
    }
    if (const auto recorded = options_.recorded ? options_.recorded(node) : std::nullopt)
      return choose(recorded->impl, recorded->config);
    const Candidate& best = *std::ranges::min_element(candidates, {}, &Candidate::seconds);
    choose(best.impl->name, best.config);
  }

  void reportUngranted() const {
    std::vector<std::string> names = {"generic"};
    for (const Implementation* impl : backend_.implementations()) names.push_back(impl->name);
    for (const Wish& wish : wishes_) {
      if (wish.granted || wish.name == "generic") continue;
      if (!wish.obstacle.empty())
        fail("--force-impl {} suits no node of this model: {}", wish.text, wish.obstacle);
      fail("--force-impl {} matches no node of this model; the target's implementations are {}", wish.text,
           join(names, ", "));
    }
  }

 private:
  std::vector<Candidate> candidatesFor(Node& node) {
    std::vector<Candidate> candidates;
    Target target = backend_.target;
    if (std::ranges::find_first_of(node.origins, options_.keptInFp32) != node.origins.end())
      target.precision = Precision::Fp32;
    for (const Implementation* impl : backend_.implementations()) {
      if (impl->op != node.op->name) continue;
      const bool empty = node.output()->type.size() == 0 || node.inputs[0]->type.size() == 0;
      Choice::Option option{impl->name, 0, empty ? "a tensor is empty" : impl->refusal(node, target)};
      const size_t first = candidates.size();
      for (Config& config :
           option.refusal.empty() ? impl->configs(node, backend_.target) : std::vector<Config>{}) {
        if (impl->weightGrowth(node, config) > options_.maxWeightGrowth) continue;
        const double seconds = impl->seconds(node, config, backend_.target);
        if (candidates.size() == first || seconds < option.seconds)
          option = {impl->name + impl->variant(config), seconds};
        candidates.push_back({impl, std::move(config), seconds});
      }
      if (candidates.size() == first && option.refusal.empty())
        option.refusal = "the weights would pass --max-weight-growth";
      for (Wish& wish : wishes_) {
        if (wish.names(impl->name) && !option.refusal.empty()) wish.obstacle = option.refusal;
      }
      node.choice.considered.push_back(std::move(option));
    }
    return candidates;
  }

  // Starts from the nearest candidate, and sets the remaining knobs through legal configs only.
  std::optional<Candidate> grant(Wish& wish, const Node& node,
                                 const std::vector<Candidate>& candidates) const {
    std::optional<Candidate> best;
    const auto rank = [&](const Candidate& each) {
      return std::pair(wish.knobsMissed(each.config), each.seconds);
    };
    for (const Candidate& candidate : candidates) {
      if (!wish.names(candidate.name())) continue;
      if (!best || rank(candidate) < rank(*best)) best = candidate;
    }
    while (best && wish.knobsMissed(best->config) > 0) {
      const std::vector<Config> neighbors = best->impl->neighbors(node, best->config, backend_.target);
      const auto nearer = std::ranges::find_if(neighbors, [&](const Config& config) {
        return wish.knobsMissed(config) < wish.knobsMissed(best->config);
      });
      if (nearer == neighbors.end()) {
        wish.obstacle =
            fmt::format("the nearest legal config of {} is {}", best->name(), toString(best->config));
        return std::nullopt;
      }
      best->config = *nearer;
    }
    return best;
  }

  const Backend& backend_;
  const SelectionOptions& options_;
  std::vector<Wish> wishes_;
};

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

}  // namespace

void selectImplementations(Graph& graph, const Backend& backend, const SelectionOptions& options) {
  requireNodes(graph, options.keptInFp32);
  Selector selector(backend, options);
  forEachGraph(graph, [&](Graph& each) {
    for (const auto& node : each.nodes) {
      if (node->choice.impl.empty()) selector.select(*node);
    }
  });
  selector.reportUngranted();
}

}  // namespace kiln
