#include "lib/dump/dot.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <thread>

#include "lib/graph/op.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"
#include "lib/support/temporary_folder.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

constexpr std::string_view kPreamble = R"(digraph model {
graph [fontname=Courier fontsize=10 ranksep=0.2 nodesep=0.3 bgcolor=transparent]
node [fontname=Courier fontsize=10 shape=box style="filled,rounded" fillcolor=white height=0.3 margin="0.12,0.05"]
edge [fontname=Courier fontsize=9 arrowsize=0.6 color=gray45 fontcolor=gray35]
)";

// Only printable ASCII, and nothing that Graphviz would take for an escape or an entity.
std::string escaped(std::string_view line) {
  constexpr size_t kLongest = 56;
  std::string text = line.size() > kLongest ? "..." : "";
  for (const char c : line.substr(line.size() - std::min(line.size(), kLongest))) {
    if (c == '&' || c == '<' || c == '>' || c == '"') {
      text += fmt::format("&#{};", static_cast<int>(c));
    } else if (c == '\\') {
      text += "\\\\";
    } else {
      text += c >= ' ' && c <= '~' ? c : '?';
    }
  }
  return text;
}

std::string label(const std::vector<std::string>& lines) {
  return "label=\"" + join(lines, "\\n", escaped) + "\"";
}

void addOps(const Node& node, std::vector<std::string>& ops, std::vector<std::string>& impls) {
  if (node.is("fused")) {
    for (const auto& member : node.regions[0].nodes) addOps(*member, ops, impls);
  } else if (!node.is("constant")) {
    ops.emplace_back(node.op->name);
    if (!node.choice.impl.empty()) impls.push_back(node.choice.impl);
  }
}

std::vector<std::string> linesOf(const Node& node) {
  constexpr size_t kMostOrigins = 4;
  constexpr size_t kLongestLine = 32;
  std::vector<std::string> ops;
  std::vector<std::string> impls;
  addOps(node, ops, impls);
  std::vector<std::string> lines = {""};
  for (const std::string& op : ops) {
    if (lines.back().size() > kLongestLine) lines.emplace_back();
    lines.back() += (lines.back().empty() ? "" : " ") + op;
  }
  lines.insert(lines.end(), impls.begin(), impls.end());
  const size_t shown = std::min(node.origins.size(), kMostOrigins);
  lines.insert(lines.end(), node.origins.begin(), node.origins.begin() + static_cast<int64_t>(shown));
  if (shown < node.origins.size()) lines.push_back(fmt::format("and {} more", node.origins.size() - shown));
  return lines;
}

// Graphviz's iterations for each node. An iteration takes time in proportion to the graph, so a large one
// gets fewer, and its layout still takes seconds.
double effortFor(size_t nodes) {
  constexpr double kBudget = 1e6;
  return std::clamp(kBudget / static_cast<double>(nodes * nodes + 1), 0.001, 100.0);
}

class DotWriter {
 public:
  explicit DotWriter(const GraphText& text) : text_(text) {}

  std::string write(const Model& model) {
    addGraph(model.graph);
    for (size_t i = 0; i < model.outputNames.size(); ++i) {
      const Value* result = model.graph.results[i];
      addEdge(result, addPort(model.outputNames[i]));
    }
    return fmt::format("{}nslimit={:.4f}\n{}{}}}\n", kPreamble, effortFor(sources_.size()), nodes_, edges_);
  }

 private:
  std::string addPort(const std::string& name) {
    const std::string id = fmt::format("p{}", ports_++);
    nodes_ += fmt::format("{0} [id={0} class=port fillcolor=gray90 {1}]\n", id, label({name}));
    return id;
  }

  void addEdge(const Value* value, const std::string& to) {
    const auto from = sources_.find(value);
    if (from != sources_.end())
      edges_ += fmt::format("{} -> {} [{}]\n", from->second, to, label({" " + text_.spell(value->type)}));
  }

  void addGraph(const Graph& graph) {
    for (const auto& param : graph.params) sources_[param.get()] = addPort(param->name);
    for (const auto& node : graph.nodes) {
      if (!node->is("constant")) addNode(*node);
    }
  }

  void addNode(const Node& node) {
    const std::string id = fmt::format("n{}", text_.numberOf(node));
    nodes_ += fmt::format("{0} [id={0} {1}{2}]\n", id, node.is("fused") ? "style=filled " : "",
                          label(linesOf(node)));
    for (const Value* input : node.inputs) addEdge(input, id);
    for (const auto& output : node.outputs) sources_[output.get()] = id;
    for (size_t i = 0; i < node.regions.size() && !node.is("fused"); ++i) {
      nodes_ += fmt::format("subgraph cluster_{}_{} {{\nstyle=dashed {}\n", id, i,
                            label({node.is("loop") ? "body"
                                   : i == 0        ? "then"
                                                   : "else"}));
      addGraph(node.regions[i]);
      nodes_ += "}\n";
      for (const Value* result : node.regions[i].results) addEdge(result, id);
    }
  }

  const GraphText& text_;
  std::unordered_map<const Value*, std::string> sources_;
  std::string nodes_, edges_;
  int ports_ = 0;
};

}  // namespace

std::string toDot(const Model& model, const GraphText& text) { return DotWriter(text).write(model); }

Drawing draw(const std::string& dot, std::chrono::steady_clock::time_point deadline) {
  const auto isLate = [&] { return std::chrono::steady_clock::now() >= deadline; };
  if (isLate()) return {.ranOutOfTime = true};
  const TemporaryFolder folder;
  std::string program = "dot";
  std::string format = "-Tsvg";
  std::string input = folder.file("graph.dot");
  std::string output = "-o" + folder.file("graph.svg");
  writeFile(input, dot);
  const std::array<char*, 5> words = {program.data(), format.data(), output.data(), input.data(), nullptr};

  posix_spawn_file_actions_t quiet;
  posix_spawn_file_actions_init(&quiet);
  posix_spawn_file_actions_addopen(&quiet, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t child = 0;
  const bool started = posix_spawnp(&child, words[0], &quiet, nullptr, words.data(), environ) == 0;
  posix_spawn_file_actions_destroy(&quiet);
  if (!started) return {};
  int status = 0;
  pid_t ended = 0;
  while ((ended = waitpid(child, &status, WNOHANG)) == 0 && !isLate())
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  if (ended == 0) {
    kill(child, SIGKILL);
    waitpid(child, &status, 0);
    return {.ranOutOfTime = true};
  }
  return {ended == child && status == 0 ? readFile(folder.file("graph.svg")) : ""};
}

}  // namespace kiln
