#include "lib/dump/json.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "lib/graph/op.h"
#include "lib/support/error.h"
#include "lib/support/file.h"

namespace kiln {
namespace {

using Json = nlohmann::ordered_json;

std::string serialize(const Json& json) {
  std::string text;
  for (const char c : json.dump(-1, ' ', false, Json::error_handler_t::replace))
    text += c == '<' ? std::string_view("\\u003c") : std::string_view(&c, 1);
  return text + "\n";
}

Json describe(const Choice::Option& option) {
  if (option.refusal.empty()) return {{"impl", option.impl}, {"seconds", option.seconds}};
  return {{"impl", option.impl}, {"refusal", option.refusal}};
}

struct GraphDescriber {
  const GraphText& text;

  Json declare(const std::vector<std::unique_ptr<Value>>& values) const {
    Json list = Json::array();
    for (const auto& value : values)
      list.push_back({{"id", text.spell(*value)}, {"name", value->name}, {"type", text.spell(value->type)}});
    return list;
  }

  Json mention(const Values& values) const {
    Json list = Json::array();
    for (const Value* value : values) list.push_back(text.spell(*value));
    return list;
  }

  Json operator()(const Node& node) const {
    Json json = {{"id", text.numberOf(node)},      {"op", node.op->name.text()},
                 {"inputs", mention(node.inputs)}, {"outputs", declare(node.outputs)},
                 {"attrs", Json::object()},        {"origins", node.origins}};
    for (const auto& [name, attr] : attrsAndMarksOf(node)) json["attrs"][name] = text.spell(attr);
    if (!node.choice.impl.empty()) {
      json["impl"] = node.choice.impl;
      json["config"] = toString(node.choice.config);
    }
    for (const Choice::Option& option : node.choice.considered)
      json["considered"].push_back(describe(option));
    for (const Graph& region : node.regions) json["regions"].push_back((*this)(region));
    return json;
  }

  Json operator()(const Graph& graph) const {
    Json nodes = Json::array();
    for (const auto& node : graph.nodes) nodes.push_back((*this)(*node));
    return {
        {"params", declare(graph.params)}, {"nodes", std::move(nodes)}, {"results", mention(graph.results)}};
  }
};

Json describeKernels(const Plan& plan, const std::vector<int>& nodes) {
  Json kernels = Json::array();
  for (const KernelSummary& operation : plan.kernels) {
    kernels.push_back({{"name", operation.name},
                       {"node", nodes[kernels.size()]},
                       {"impl", operation.impl},
                       {"config", operation.config},
                       {"nodes", operation.nodes},
                       {"flops", operation.flops},
                       {"bytes", operation.bytes},
                       {"functions", Json::array()}});
  }
  walk(plan.steps, [&](const Step& step) {
    if (const auto* launch = std::get_if<step::Launch>(&step))
      kernels[launch->kernel]["functions"].push_back(plan.functions[launch->function].name);
  });
  return kernels;
}

Json describeTemporaries(const Plan& plan) {
  std::map<int, std::pair<int, int>> users;  // The first and the last kernel to touch each storage.
  walk(plan.steps, [&](const Step& step) {
    const auto* launch = std::get_if<step::Launch>(&step);
    if (launch == nullptr) return;
    for (const Address& address : launch->buffers)
      users.try_emplace(address.storage, launch->kernel, 0).first->second.second = launch->kernel;
  });
  Json temporaries = Json::array();
  for (const auto& [number, span] : users) {
    const Storage& storage = plan.storages[number];
    if (!storage.slot && !storage.arenaOffset) continue;
    temporaries.push_back(
        {{"name", storage.name},
         {"bytes", typicalValue(storage.bytes)},
         {storage.slot ? "slot" : "offset", storage.slot ? *storage.slot : *storage.arenaOffset},
         {"first_kernel", span.first},
         {"last_kernel", span.second}});
  }
  return temporaries;
}

}  // namespace

std::string toJson(const Model& model, const std::string& pass, const GraphText& text) {
  return serialize(
      {{"pass", pass}, {"graph", GraphDescriber{text}(model.graph)}, {"outputs", model.outputNames}});
}

std::string toJson(const Plan& plan, const std::vector<int>& nodes) {
  return serialize({{"kernels", describeKernels(plan, nodes)},
                    {"arena_bytes", plan.arenaBytes},
                    {"temporaries", describeTemporaries(plan)}});
}

std::string toJson(const std::string& text) { return serialize(Json(text)); }

std::map<std::string, double> readProfile(const std::string& path) {
  const std::string text = readFile(path);
  std::map<std::string, double> milliseconds;
  try {
    const Json profile = Json::parse(text);
    for (const Json& kernel : profile.at("kernels"))
      milliseconds[kernel.at("name").get<std::string>()] = kernel.at("median_ms").get<double>();
  } catch (const Json::exception&) {
    fail("'{0}' is not a profile; make one with: kiln bench MODULE --profile --json > {0}", path);
  }
  return milliseconds;
}

}  // namespace kiln
