// The state that lowering shares: the plan so far, and where each value lives.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "passes/plan/passes.h"

namespace kiln {

class PlanBuilder {
 public:
  explicit PlanBuilder(const Backend& backend) : backend(backend) {}

  /// Emits the steps of a graph whose parameters have addresses.
  void lower(const Graph& graph);

  int addStorage(Storage::Kind kind, std::string name, Expr bytes);
  /// Where a value lives, giving it storage if it has none.
  Address addressOf(const Value* value);
  void setAddress(const Value* value, Address address) { addresses_[value] = address; }
  /// Makes sure that a storage has room as the symbols stand now.
  void reserve(int storage, bool keep = false);

  /// Gives `to` room and the contents of `from`, unless they lie in one place.
  void copy(const Value* to, const Value* from);

  void emit(Step step) { plan.steps.push_back(std::move(step)); }
  /// The steps that `body` emits, kept out of the current list.
  Steps collect(const std::function<void()>& body);

  Plan plan;
  /// The groups whose first stage copies an input into an output, and the symbols that say it is there
  /// already.
  std::unordered_map<const Node*, Expr> keptInputs;
  std::vector<KernelSite> sites;
  const Backend& backend;

 private:
  using Addresses = std::unordered_map<const BufferDecl*, Address>;

  void placeParts(const Graph& graph);
  void placeUpdates(const Graph& graph);
  bool runsAtLoad(const Node& group) const;
  void lowerGroup(const Node& group);
  void launch(Kernel::Stage& stage, const Substitution& parameters, const Addresses& addresses, Expr isEmpty);
  void prepareForImages(const Node& group, Kernel& kernel, const std::vector<Buffer>& buffers);
  /// For the group's inputs and then its outputs; null for a tensor inside a chain.
  std::vector<Buffer> buffersFor(const Node& group, Addresses& addresses);
  Buffer bufferFor(const Value* value);
  Address faultWord(const std::string& message);

  std::unordered_map<const Value*, Address> addresses_;
  std::unordered_map<std::string, int> functionsByText_;
  std::unordered_map<const std::byte*, int> constantsByData_;
  std::unordered_set<const Value*> padded_, madeAtLoad_;
  std::vector<bool> reserved_;
  int faultStorage_ = -1;
};

/// The most elements that the innermost `axes` may hold.
int64_t rowElementsOf(const TensorType& type, int axes);

void lowerIf(PlanBuilder& builder, const Node& node);
void lowerLoop(PlanBuilder& builder, const Node& node);

}  // namespace kiln
