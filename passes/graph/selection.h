// What the passes that choose between ways to compute a node share.
#pragma once

#include "passes/graph/passes.h"

namespace kiln {

struct Candidate {
  const Implementation* impl;
  Config config;
  double seconds;
  double weightBytes;  ///< Once prepared.

  std::string name() const { return impl->name + impl->variant(config); }
};

/// Every config that the backend's implementations offer for `node`. Each implementation's verdict is added
/// to `considered`.
std::vector<Candidate> candidatesFor(const Node& node, const Backend& backend,
                                     const SelectionOptions& options,
                                     std::vector<Choice::Option>& considered);

/// For each value: the squared relative error of its graph's results, over a small one of its own that causes
/// that. A region counts as a network of its own.
std::unordered_map<const Value*, double> errorGainsIn(Graph& graph);

/// One --force-impl.
class ForcedImplementation {
 public:
  explicit ForcedImplementation(const std::string& flag);

  bool isGeneric() const { return name_ == "generic"; }
  /// The candidate that the flag names, with its knobs set, if that is legal for `node`.
  std::optional<Candidate> applyTo(const Node& node, std::vector<Candidate> candidates, const Target& target);
  /// Fails with the reason if it has applied to no node.
  void requireApplied(const Backend& backend) const;

 private:
  bool names(const std::string& impl) const;
  int64_t knobsMissed(const Config& config) const;
  Candidate withKnobsSet(const Node& node, Candidate candidate, const Target& target) const;

  std::string flag_, name_;
  Config knobs_;
  bool applied_ = false;
  std::string obstacle_;
};

}  // namespace kiln
