// Schedules one fused group, and lists the launches of its kernel.
#include <algorithm>

#include "lib/kernel/chain.h"
#include "lib/kernel/fallback.h"
#include "lib/support/text.h"
#include "passes/loop/passes.h"
#include "passes/plan/plan_builder.h"

namespace kiln {
namespace {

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
  const Implementation* impl = backend.implementationOf(anchor);
  const std::string source = anchor.origins.empty() ? std::string(anchor.op->name) : anchor.origins[0];
  KernelSummary operation{.name = fmt::format("k{}_{}", number, toIdentifier(source)),
                          .impl = backend.describe(anchor),
                          .config = toString(anchor.choice.config),
                          .nodes = group.origins,
                          .flops = flopsOf(group),
                          .peakFlops = backend.peakFlopsOf(group),
                          .flushesDenormals = mayFlushDenormals(group),
                          .isRounded = impl != nullptr && impl->roundsOperands(anchor)};
  for (const Value* tensor : joined(group.inputs, group.regions[0].results)) {
    operation.bytes += static_cast<double>(typicalValue(tensor->type.byteSize()));
    operation.isRounded |= tensor->dtype() == halfType(backend.target);
  }
  if (updatedInput(group)) {  // Of its data and its result, it touches only a box.
    const TensorType& patch = group.regions[0].results[0]->producer->inputs[1]->type;
    operation.bytes -=
        2 * static_cast<double>(typicalValue(group.output()->type.byteSize() - patch.byteSize()));
  }
  return operation;
}

KernelSummary describe(const Chain& chain, const Backend& backend, size_t number) {
  KernelSummary whole = describe(*chain[0], backend, number);
  for (size_t i = 1; i < chain.size(); ++i) {
    const KernelSummary next = describe(*chain[i], backend, number);
    whole.impl += "+" + next.impl;
    whole.config += "; " + next.config;
    addOrigins(whole.nodes, next.nodes);
    whole.flops += next.flops;
    whole.peakFlops += next.peakFlops;
    whole.bytes += next.bytes - 2 * typical(chain[i - 1]->output()->type.byteSize());
    whole.flushesDenormals &= next.flushesDenormals;
    whole.isRounded |= next.isRounded;
  }
  return whole;
}

}  // namespace

Address PlanBuilder::faultWord(const std::string& message) {
  if (faultStorage_ < 0) faultStorage_ = addStorage(Storage::Kind::Faults, "faults", 0);
  const Address word{faultStorage_, plan.storages[faultStorage_].bytes};
  plan.faults.push_back(message);
  plan.storages[faultStorage_].bytes = word.offset + sizeof(int32_t);
  return word;
}

std::vector<Buffer> PlanBuilder::buffersFor(const Node& group, Addresses& addresses) {
  Values tensors = group.inputs;
  for (const auto& output : group.outputs) tensors.push_back(output.get());
  std::vector<Buffer> buffers;
  for (const Value* tensor : tensors) {
    Buffer& buffer = buffers.emplace_back();
    if (isChained(tensor)) continue;
    const Address address = addressOf(tensor);
    addresses[(buffer = bufferFor(tensor)).get()] = address;
    if (tensor->producer == &group && !reserved_[address.storage]) reserve(address.storage);
  }
  if (const std::optional<size_t> data = updatedInput(group)) {
    copy(group.output(), group.inputs[*data]);
    // A kernel takes it for granted that its buffers do not overlap.
    if (addressOf(group.inputs[*data]).storage == addressOf(group.output()).storage)
      buffers[*data] = buffers.back();
  }
  return buffers;
}

void PlanBuilder::lowerGroup(const Node& group) {
  if (group.marks.isChained) return;
  const Chain chain = chainEndingIn(group);
  Addresses addresses;
  std::vector<Buffer> buffers;
  std::vector<Ports> ports;
  for (const Node* member : chain) {
    buffers = buffersFor(*member, addresses);
    const auto outputs = buffers.begin() + std::ssize(member->inputs);
    ports.emplace_back(*member, std::vector(buffers.begin(), outputs), std::vector(outputs, buffers.end()));
  }
  const Expr isEmpty = eq(group.output()->type.size(), 0);
  if (isEmpty == true) return;

  Kernel kernel(ports.back(), backend.target, backend.traits);
  if (chain.size() > 1) {
    scheduleChain(backend, kernel, chain, ports);
  } else {
    backend.schedule(kernel);
    addFallback(kernel);
  }
  if (backend.traits.hasImages) prepareForImages(group, kernel, buffers);
  plan.kernels.push_back(describe(chain, backend, plan.kernels.size()));
  sites.push_back({&group});
  for (const auto& output : group.outputs) sites.back().outputs.push_back(addressOf(output.get()));
  for (const Ports& each : ports) {
    if (!each.faultMessage().empty()) addresses[each.faultBuffer().get()] = faultWord(each.faultMessage());
  }
  for (const Buffer& workspace : kernel.workspaces) {
    const int storage =
        addStorage(Storage::Kind::Temporary, workspace->name,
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

void PlanBuilder::launch(Kernel::Stage& stage, const Substitution& parameters, const Addresses& addresses,
                         Expr isEmpty) {
  Function& function = stage.function;
  removeDeadCode(function);
  inferParameters(function);
  reuseLoads(function);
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
  // Kernels may share a function, which then flushes only if all of them may.
  bool& flushes = plan.functions[launch.function].flushesDenormals;
  flushes = (isNew || flushes) && plan.kernels.back().flushesDenormals;
  emit(std::move(launch));
}

}  // namespace kiln
