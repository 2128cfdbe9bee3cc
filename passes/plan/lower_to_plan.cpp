#include <algorithm>
#include <numeric>
#include <utility>

#include "lib/graph/ops.h"
#include "lib/ir/conversion.h"
#include "lib/kernel/fallback.h"
#include "lib/reference/evaluator.h"
#include "lib/support/error.h"
#include "lib/support/text.h"
#include "passes/loop/passes.h"
#include "passes/plan/plan_builder.h"
#include "passes/plan/updates_in_place.h"

namespace kiln {
namespace {

using Kind = Storage::Kind;

Tensor inMemoryOrder(const Value* constant) {
  if (constant->type.isPlain()) return *constant->constant();
  Graph scratch;
  const Val moved =
      ops::transpose(GraphBuilder(scratch).constant(*constant->constant()), constant->type.layout.order);
  return evaluateNode(*moved->producer, {*constant->constant()})[0];
}

// From a tensor's first element to just past its last.
Expr spanOf(const TensorType& type) {
  if (type.layout.enclosing.empty()) return type.size();
  Expr span = 1;
  const Exprs strides = type.strides();
  for (int axis = 0; axis < type.rank(); ++axis) span = span + (type.shape[axis] - 1) * strides[axis];
  return span;
}

/// With any padding.
Shape roomOf(const TensorType& type) {
  return type.layout.enclosing.empty() ? type.shape : type.layout.enclosing;
}

/// The most elements that the innermost `axes` may hold.
int64_t rowElementsOf(const TensorType& type, int axes) {
  const Shape inMemory = permuted(roomOf(type), type.axisOrder());
  return product({inMemory.end() - std::min(axes, type.rank()), inMemory.end()})->range.max;
}

step::Guard guardAt(const Node& node, Expr condition, const std::string& message, Exprs values) {
  std::string where = node.origins.empty() ? "" : fmt::format("node '{}': ", node.origins[0]);
  std::ranges::replace(where, '{', '(');  // In a node's name, "{}" must not stand for a value.
  std::ranges::replace(where, '}', ')');
  return {condition, where + message, std::move(values)};
}

void lowerReadDim(PlanBuilder& builder, const Node& node) {
  // Read into an unbounded symbol first: the simplifier would take the real one's range for granted.
  const Expr symbol = node.get<Expr>("symbol");
  const Expr value = makeVar(symbol->name, DType::Index);
  const auto [least, most] = symbol->range;
  builder.emit(step::Read{value, builder.addressOf(node.inputs[0]), DType::I64});
  const Expr inRange =
      (least <= -Range::kUnbounded || value >= least) && (most >= Range::kUnbounded || value <= most);
  builder.emit(guardAt(node, inRange, "a size is {}, outside {} to {}", {value, least, most}));
  builder.emit(step::Assign{{symbol}, {value}});
}

void emitRounds(PlanBuilder& builder, const Kernel& kernel, const std::function<void()>& launchStages) {
  if (kernel.rounds == 1) return launchStages();
  Steps body = builder.collect(launchStages);
  body.emplace_back(step::Assign{{kernel.round}, {kernel.round + 1}});
  builder.emit(step::Assign{{kernel.round}, {0}});
  builder.emit(step::While{kernel.round < kernel.rounds, std::move(body), true});
}

// Schedules are sums of products, where a denormal is slowest and counts for nothing.
bool mayFlushDenormals(const Node& group) {
  const auto needsThem = [](const auto& member) {
    for (int i = 0; i < std::ssize(member->inputs); ++i) {
      const bool isData = member->inputs[i]->constant() == nullptr;
      if (isData && responseOf(*member, i) >= Response::Pole) return true;
    }
    return member->marks.isExact;
  };
  return !anchorOf(group).choice.impl.empty() && std::ranges::none_of(group.regions[0].nodes, needsThem);
}

KernelSummary describe(const Node& group, const Backend& backend, size_t number) {
  const Node& anchor = anchorOf(group);
  const std::string source = anchor.origins.empty() ? std::string(anchor.op->name) : anchor.origins[0];
  KernelSummary operation{.name = fmt::format("k{}_{}", number, toIdentifier(source)),
                          .impl = backend.describe(anchor),
                          .config = toString(anchor.choice.config),
                          .nodes = group.origins,
                          .flops = flopsOf(group),
                          .flushesDenormals = mayFlushDenormals(group)};
  for (const Value* input : group.inputs)
    operation.bytes += static_cast<double>(typicalValue(input->type.byteSize()));
  for (const auto& output : group.outputs)
    operation.bytes += static_cast<double>(typicalValue(output->type.byteSize()));
  if (updatedInput(group)) {  // Of its data and its result, it touches only a box.
    const TensorType& patch = group.regions[0].results[0]->producer->inputs[1]->type;
    operation.bytes -=
        2 * static_cast<double>(typicalValue(group.output()->type.byteSize() - patch.byteSize()));
  }
  return operation;
}

// For a result that continue-caches has marked. The input is copied by the first part of a concat, or by the
// first stage of a scatter.
std::optional<Continuation> continuationOf(const Value* result, const Graph& graph, PlanBuilder& builder) {
  const Node* group = result->producer;
  if (group == nullptr) return std::nullopt;
  const Node& marked = group->is("fused") ? anchorOf(*group) : *group;
  if (!marked.marks.spare.defined() || (marked.is("concat") && &marked != group)) return std::nullopt;
  if (marked.is("concat")) group = marked.inputs[0]->producer;
  KILN_CHECK(group != nullptr && group->is("fused") && !group->inputs.empty());
  const auto input = std::ranges::find(graph.params, group->inputs[0], &std::unique_ptr<Value>::get);
  if (input == graph.params.end()) return std::nullopt;
  return Continuation{static_cast<int>(input - graph.params.begin()),
                      marked.is("concat") ? static_cast<int>(marked.integer("axis")) : -1, marked.marks.spare,
                      builder.keptInputs[group] = makeSymbol("is_kept", {0, 1}, 0)};
}

}  // namespace

int PlanBuilder::addStorage(Kind kind, std::string name, Expr bytes) {
  plan.storages.push_back({kind, std::move(name), bytes});
  reserved_.push_back(false);
  return static_cast<int>(plan.storages.size()) - 1;
}

Address PlanBuilder::addressOf(const Value* value) {
  if (const auto found = addresses_.find(value); found != addresses_.end()) return found->second;
  if (value->constant() == nullptr) {
    // The parts of a concat have their addresses by now, so any other room around a tensor is its own.
    if (!value->type.layout.enclosing.empty()) padded_.insert(value);
    const int storage =
        addStorage(Kind::Temporary, value->name, product(roomOf(value->type)) * bytesOf(value->dtype()));
    plan.storages[storage].rowElements = rowElementsOf(value->type, 2);
    return addresses_[value] = {storage};
  }
  const Tensor data = inMemoryOrder(value);
  const auto [entry, isNew] =
      constantsByData_.try_emplace(data.bytes(), static_cast<int>(plan.storages.size()));
  if (isNew) {
    addStorage(Kind::Constant, value->name, data.byteSize());
    plan.storages.back().constant = data;
  }
  return addresses_[value] = {entry->second};
}

void PlanBuilder::reserve(int storage, bool keep) {
  reserved_[storage] = true;
  if (plan.storages[storage].kind == Kind::Output || !plan.storages[storage].bytes.isConst())
    emit(step::Reserve{storage, keep});
}

void PlanBuilder::copy(const Value* to, const Value* from) {
  const Address address = addressOf(to), source = addressOf(from);
  if (address.storage == source.storage) return;
  reserve(address.storage);
  emit(step::Copy{address, source, to->type.byteSize()});
}

Steps PlanBuilder::collect(const std::function<void()>& body) {
  Steps outer = std::exchange(plan.steps, {});
  body();
  return std::exchange(plan.steps, std::move(outer));
}

void PlanBuilder::lower(const Graph& graph) {
  placeParts(graph);
  placeUpdates(graph);
  for (const auto& node : graph.nodes) {
    if (node->is("fused") && runsAtLoad(*node)) {
      std::ranges::move(collect([&] { lowerGroup(*node); }), std::back_inserter(plan.setup));
      madeAtLoad_.insert(node->output());
    } else if (node->is("fused")) {
      lowerGroup(*node);
    } else if (node->is("guard")) {
      emit(guardAt(*node, node->get<Expr>("condition"), node->get<std::string>("message"),
                   node->get<Exprs>("values")));
    } else if (node->is("read_dim")) {
      lowerReadDim(*this, *node);
    } else if (node->is("draw")) {
      emit(step::Draw{node->get<Expr>("symbol")});
    } else if (node->is("if")) {
      lowerIf(*this, *node);
    } else if (node->is("loop")) {
      lowerLoop(*this, *node);
    } else if (!node->is("constant") && !node->marks.isInPlace) {
      bug("{} is in no fused group", node->op->name);
    }
  }
}

bool PlanBuilder::runsAtLoad(const Node& group) const {
  const auto isMade = [&](const Value* input) { return madeAtLoad_.contains(input); };
  const auto isKnown = [&](const Value* input) { return input->constant() != nullptr || isMade(input); };
  const auto isMarked = [](const auto& member) { return member->marks.runsAtLoad; };
  return std::ranges::all_of(group.inputs, isKnown) &&
         (std::ranges::any_of(group.inputs, isMade) ||
          std::ranges::any_of(group.regions[0].nodes, isMarked)) &&
         !anchorOf(group).is("winograd_conv");
}

void PlanBuilder::placeParts(const Graph& graph) {
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (!(*node)->marks.isInPlace) continue;
    const Value* whole = (*node)->output();
    const int64_t axis = (*node)->integer("axis");
    Address next = addressOf(whole);
    for (const Value* part : (*node)->inputs) {
      setAddress(part, next);
      next.offset = abbreviated(next.offset +
                                part->shape()[axis] * whole->type.strides()[axis] * bytesOf(whole->dtype()));
    }
  }
}

// Backwards, so that a chain of updates begins where its last one must end, such as in an output.
void PlanBuilder::placeUpdates(const Graph& graph) {
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    for (const auto& output : (*node)->outputs) {
      const Value* earlier = updatedInPlace(graph, output.get());
      if (earlier == nullptr || addresses_.contains(earlier)) continue;
      if (earlier->producedBy("fused") != nullptr || updatedInPlace(graph, earlier) != nullptr)
        setAddress(earlier, addressOf(output.get()));
    }
  }
}

Buffer PlanBuilder::bufferFor(const Value* value) {
  const Address address = addressOf(value);
  const Kind kind = plan.storages[address.storage].kind;
  const bool callersOwn =
      backend.target.device == Device::Cpu && (kind == Kind::Input || kind == Kind::Output);
  const int alignment =
      callersOwn ? bytesOf(value->dtype()) : static_cast<int>(std::gcd(knownDivisor(address.offset), 16));
  const Expr size = padded_.contains(value) ? product(roomOf(value->type)) : spanOf(value->type);
  return std::make_shared<BufferDecl>(
      BufferDecl{value->name, storageType(value->dtype()), Scope::Global, size, alignment});
}

// An image may hold halves, which suit a schedule's weights but not other constants or a reduction's sums.
void PlanBuilder::prepareForImages(const Node& group, Kernel& kernel, const std::vector<Buffer>& buffers) {
  const Node& anchor = kernel.node;
  Values values = group.inputs;
  for (size_t i = 0; i < values.size(); ++i) {
    const bool isWeight = !anchor.choice.impl.empty() && anchor.inputs[1] == group.regions[0].params[i].get();
    if (isWeight && values[i]->constant() != nullptr)
      plan.storages[addressOf(values[i]).storage].rowElements = rowElementsOf(values[i]->type, 1);
  }
  const bool reduces = summarizesRows(anchor);
  for (const auto& output : group.outputs) {
    if (reduces) plan.storages[addressOf(output.get()).storage].rowElements = 0;
    values.push_back(output.get());
  }
  for (size_t i = 0; i < values.size(); ++i) {
    if (!padded_.contains(values[i])) continue;
    for (Kernel::Stage& stage : kernel.stages)
      widenToTexels(stage.function.body, buffers[i], values[i]->shape()[texelAxis(values[i]->type)]);
  }
}

Address PlanBuilder::faultWord(const std::string& message) {
  if (faultStorage_ < 0) faultStorage_ = addStorage(Kind::Faults, "faults", 0);
  const Address word{faultStorage_, plan.storages[faultStorage_].bytes};
  plan.faults.push_back(message);
  plan.storages[faultStorage_].bytes = word.offset + sizeof(int32_t);
  return word;
}

void PlanBuilder::lowerGroup(const Node& group) {
  std::unordered_map<const BufferDecl*, Address> addresses;
  std::vector<Buffer> buffers;  // The inputs, and then the outputs.
  for (const Value* input : group.inputs)
    addresses[buffers.emplace_back(bufferFor(input)).get()] = addressOf(input);
  for (const auto& output : group.outputs) {
    const Address address = addressOf(output.get());
    addresses[buffers.emplace_back(bufferFor(output.get())).get()] = address;
    if (!reserved_[address.storage]) reserve(address.storage);
  }
  if (const std::optional<size_t> data = updatedInput(group)) {
    copy(group.output(), group.inputs[*data]);
    // A kernel takes it for granted that its buffers do not overlap.
    if (addressOf(group.inputs[*data]).storage == addressOf(group.output()).storage)
      buffers[*data] = buffers.back();
  }
  const Expr isEmpty = eq(group.output()->type.size(), 0);
  if (isEmpty == true) return;

  const auto outputs = buffers.begin() + std::ssize(group.inputs);
  Ports ports(group, {buffers.begin(), outputs}, {outputs, buffers.end()});
  Kernel kernel(ports, backend.target);
  backend.schedule(kernel);
  addFallback(kernel);
  if (backend.target.gpu.prefersTextures()) prepareForImages(group, kernel, buffers);
  plan.kernels.push_back(describe(group, backend, plan.kernels.size()));
  sites.push_back({&group});
  for (const auto& output : group.outputs) sites.back().outputs.push_back(addressOf(output.get()));
  if (!ports.faultMessage().empty()) addresses[ports.faultBuffer().get()] = faultWord(ports.faultMessage());
  for (const Buffer& workspace : kernel.workspaces) {
    const int storage =
        addStorage(Kind::Temporary, workspace->name,
                   substitute(workspace->size, kernel.parameters) * bytesOf(workspace->dtype));
    addresses[workspace.get()] = {storage};
    reserve(storage);
  }
  const size_t firstNew = plan.functions.size();
  const auto launchStages = [&](bool followRounds) {
    for (Kernel::Stage& stage : kernel.stages) {
      if (stage.followsRounds != followRounds) continue;
      const bool onlyCopies = &stage == &kernel.stages.front() && keptInputs.contains(&group);
      launch(stage, kernel.parameters, addresses,
             onlyCopies ? isEmpty || keptInputs.at(&group) > 0 : isEmpty);
    }
  };
  emitRounds(*this, kernel, [&] { launchStages(false); });
  launchStages(true);
  for (size_t i = firstNew; i < plan.functions.size(); ++i) {
    std::string& name = plan.functions[i].name;
    const std::string& stem = plan.kernels.back().name;
    name = kernel.stages.size() == 1 ? stem : fmt::format("{}_{}{}", stem, toIdentifier(name), i - firstNew);
  }
}

void PlanBuilder::launch(Kernel::Stage& stage, const Substitution& parameters,
                         const std::unordered_map<const BufferDecl*, Address>& addresses, Expr isEmpty) {
  Function& function = stage.function;
  removeDeadCode(function);
  inferParameters(function);
  verify(function);
  step::Launch launch{.blocks = select(isEmpty, 0, substitute(stage.blocks, parameters)),
                      .sharedBytes = substitute(sharedMemoryOf(function).bytes, parameters),
                      .kernel = static_cast<int>(plan.kernels.size()) - 1};
  for (const Expr scalar : function.scalars) launch.scalars.push_back(substitute(scalar, parameters));
  for (const Buffer& buffer : function.buffers) launch.buffers.push_back(addresses.at(buffer.get()));
  // The range of the block's number decides what a backend may assume, so it is part of a kernel's identity.
  const std::string identity = fmt::format("{} {}", function.block->range.max, toString(function, false));
  const auto [entry, isNew] = functionsByText_.try_emplace(identity, static_cast<int>(plan.functions.size()));
  if (isNew) plan.functions.push_back(std::move(function));
  launch.function = entry->second;
  emit(std::move(launch));
}

Plan lowerToPlan(const Model& model, const Backend& backend, std::vector<KernelSite>* sites) {
  PlanBuilder builder(backend);
  const auto port = [&](Kind kind, const std::string& name, const Value* value) {
    const int storage = builder.addStorage(kind, name, value->type.byteSize());
    builder.setAddress(value, {storage});
    return Endpoint{name, value->dtype(), value->shape(), storage};
  };
  for (const auto& input : model.graph.params)
    builder.plan.inputs.push_back(port(Kind::Input, input->name, input.get()));
  for (size_t i = 0; i < model.outputNames.size(); ++i) {
    builder.plan.outputs.push_back(port(Kind::Output, model.outputNames[i], model.graph.results[i]));
    builder.plan.outputs.back().continues = continuationOf(model.graph.results[i], model.graph, builder);
  }
  builder.lower(model.graph);
  if (sites != nullptr) *sites = std::move(builder.sites);
  return std::move(builder.plan);
}

}  // namespace kiln
