#include "lib/tune/workload.h"

#include <algorithm>

#include "lib/driver/backends.h"
#include "lib/driver/pipeline.h"
#include "lib/graph/low_bit_ops.h"
#include "lib/graph/window.h"
#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln::tune {
namespace {

std::string sizeText(Expr size) { return fmt::format("{}{}", size.isConst() ? "" : "~", typicalValue(size)); }

std::string sizesText(const Exprs& sizes) { return join(sizes, "x", sizeText); }

using Fields = std::map<std::string_view, std::string>;

Fields convFields(const Node& conv) {
  const Window window = Window::of(conv);
  return {{"dilations", join(window.dilations, "x")}, {"groups", std::to_string(conv.integer("groups"))},
          {"kernel", join(window.filter, "x")},       {"pads", sizesText(window.pads)},
          {"size", sizesText(window.size)},           {"strides", join(window.strides, "x")}};
}

Fields lowBitFields(const Node& product) {
  const LowBitWeight weight(product);
  return {{"bits", std::to_string(weight.bits)},
          {"block", std::to_string(weight.block)},
          {"shape", sizesText(product.output()->shape())}};
}

// Stored records hold these words, so they stay as they are whatever the graph comes to call things.
std::pair<std::string_view, Fields> wordsFor(const Node& node) {
  if (node.is("conv")) return {"conv", convFields(node)};
  if (node.is("conv_transpose")) return {"conv_transpose", convFields(node)};
  if (node.is("integer_conv")) return {"integer_conv", convFields(node)};
  if (node.is("matmul")) return {"matmul", {}};
  if (node.is("integer_matmul")) return {"integer_matmul", {}};
  if (node.is("low_bit_matmul")) return {"packed_matmul", lowBitFields(node)};
  if (node.is("attention")) return {"attention", {{"scale", fmt::format("{}", node.get<double>("scale"))}}};
  bug("{} has knobs, but tuning records have no words for it", node.op->name);
}

// For each workload, the last of the records that were tuned nearest to the target's thread count.
std::map<std::string, Variant> keptVariants(const std::vector<Record>& records, const Target& target) {
  std::map<std::string, Variant> kept;
  std::map<std::string, int> nearest;
  for (const Record& record : records) {
    const int distance = record.threads == 0 ? INT32_MAX : std::abs(record.threads - tunedThreads(target));
    if (record.kind != Record::Kind::Kept ||
        distance > nearest.try_emplace(record.workload, distance).first->second)
      continue;
    nearest[record.workload] = distance;
    kept[record.workload] = record.variant;
  }
  return kept;
}

}  // namespace

std::string workloadKey(const Node& node) {
  const std::string operands = join(node.inputs, ", ", [](const Value* input) {
    return fmt::format("{}{}[{}]", input->constant() != nullptr ? "const " : "", nameOf(input->dtype()),
                       sizesText(input->shape()));
  });
  auto [op, fields] = wordsFor(node);
  if (node.marks.isExact) fields["exact"] = "1";
  std::string key = fmt::format("{}({})", op, operands);
  for (const auto& [name, value] : fields) key += fmt::format(" {}={}", name, value);
  return key;
}

std::string targetKey(const Target& target) {
  return fmt::format("{} {}", target.key(), nameOf(target.precision));
}

int tunedThreads(const Target& target) { return target.device == Device::Cpu ? target.cpu.threads : 0; }

bool isLegal(const Variant& variant, const Node& node, const Backend& backend,
             const SelectionOptions& selection) {
  // Selection only reads the node's inputs, so a graph of this one node will do.
  Graph alone;
  Node& copy = *alone.nodes.emplace_back(clone(node, node.inputs));
  copy.choice = {};
  SelectionOptions forcing = selection;
  forcing.forced = {toString(variant)};
  std::erase_if(forcing.keptInFp32,
                [&](const std::string& name) { return std::ranges::count(node.origins, name) == 0; });
  try {
    selectImplementations(alone, backend, forcing);
  } catch (const UserError&) {
    return false;
  }
  return copy.choice.impl == variant.impl && copy.choice.config == variant.config;
}

void followBuiltInRecords(CompileOptions& options, const std::string& text) {
  const std::shared_ptr<const Backend> backend = makeBackend(options);
  const auto kept = keptVariants(
      parseRecords(text, "", targetKey(backend->target), [](const std::string&) {}), backend->target);
  options.selection.recorded = [backend, kept, selection = selectionOf(options)](const Node& node) {
    const auto found = kept.find(workloadKey(node));
    const bool usable = found != kept.end() && isLegal(found->second, node, *backend, selection);
    return usable ? std::optional(Choice{found->second.impl, found->second.config}) : std::nullopt;
  };
}

RecordedChoices::RecordedChoices(const std::string& path, bool required, CompileOptions& options, Warn warn)
    : path_(path),
      required_(required),
      warn_(std::move(warn)),
      backend_(makeBackend(options)),
      selection_(selectionOf(options)),
      kept_(keptVariants(readRecords(path, targetKey(backend_->target), warn_), backend_->target)) {
  options.selection.recorded = [this](const Node& node) { return find(node); };
  options.selection.isRecorded = [this](const Node& node) { return kept_.contains(workloadKey(node)); };
}

int64_t RecordedChoices::covered() const {
  return std::ranges::count(covers_, true, &std::pair<const std::string, bool>::second);
}

std::optional<Choice> RecordedChoices::find(const Node& node) {
  const std::string key = workloadKey(node);
  const auto kept = kept_.find(key);
  const bool usable = kept != kept_.end() && isLegal(kept->second, node, *backend_, selection_);
  if (covers_.try_emplace(key, usable).second && kept != kept_.end() && !usable) {
    warn_(fmt::format("{}: the record for {} is not legal with these flags; using the default", path_, key));
  }
  if (usable) return Choice{kept->second.impl, kept->second.config};
  if (required_)
    fail("{} has no usable record for {}; run `kiln tune` with the same flags, or drop --require-records",
         path_, key);
  return selection_.recorded ? selection_.recorded(node) : std::nullopt;
}

}  // namespace kiln::tune
