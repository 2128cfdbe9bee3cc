#include "lib/dump/dump_folder.h"

#include <filesystem>
#include <utility>

#include "lib/dump/dot.h"
#include "lib/dump/json.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"

namespace kiln {

namespace fs = std::filesystem;

DumpFolder::DumpFolder(std::string path, const std::string& profilePath) : path_(std::move(path)) {
  if (!profilePath.empty()) report_.milliseconds = readProfile(profilePath);
  for (const char* part : {"/kernels", "/constants"}) {
    std::error_code error;
    fs::create_directories(path_ + part, error);
    if (error) fail("cannot create '{}': {}", path_, error.message());
  }
}

void DumpFolder::addGraph(size_t number, const std::string& pass, const Model& model) {
  earlierConstants_ = std::exchange(constants_, {});
  const GraphText text(model.graph, [&](const Tensor& tensor) { return storeConstant(tensor); });
  const std::string stem = fmt::format("{:02}-{}", number, pass);
  write(stem + ".txt", text.file(model.outputNames, pass));
  const Report::Stage& stage =
      report_.stages.emplace_back(Report::Stage{toJson(model, pass, text), toDot(model, text)});
  write(stem + ".json", stage.json);
  write(stem + ".dot", stage.dot);
  earlierConstants_.clear();
  nextNumber_ = number + 1;
}

void DumpFolder::addPlan(const Plan& plan, const Graph& graph, const std::vector<KernelSite>& sites) {
  const GraphText text(graph);
  std::vector<int> nodes;
  for (const KernelSite& site : sites) nodes.push_back(text.numberOf(*site.group));
  report_.plan = toJson(plan, nodes);
  write(fmt::format("{:02}-plan.txt", nextNumber_), toString(plan));
  write(fmt::format("{:02}-plan.json", nextNumber_), report_.plan);
  for (const Function& kernel : plan.functions) addSource(kernel.name + ".loop", toString(kernel));
}

void DumpFolder::addSource(const std::string& name, std::string_view text) {
  write("kernels/" + name, text);
  for (const char* shown : {".loop", ".s", ".cu", ".cl"}) {
    if (name.ends_with(shown)) report_.sources[name] = text;
  }
}

void DumpFolder::writeReport(const std::string& failure) {
  report_.failure = failure;
  if (!report_.stages.empty()) write("report.html", toHtml(report_));
}

void DumpFolder::write(const std::string& name, std::string_view bytes) const {
  writeFile(path_ + "/" + name, bytes);
}

// Files are named by their contents, so the passes that leave a constant alone share one.
std::string DumpFolder::storeConstant(const Tensor& tensor) {
  if (auto earlier = earlierConstants_.extract(tensor.bytes())) constants_.insert(std::move(earlier));
  auto& [kept, file] = constants_[tensor.bytes()];
  if (file.empty()) {
    const std::string_view bytes(reinterpret_cast<const char*>(tensor.bytes()), tensor.byteSize());
    kept = tensor;
    file = fmt::format("constants/{:016x}.bin", std::hash<std::string_view>()(bytes));
    write(file, bytes);
  }
  return file;
}

ParsedModel readDumpedModel(const std::string& path) {
  const auto load = [&](const std::string& file) {
    const fs::path relative = fs::path(file).lexically_normal();
    if (relative.empty() || relative.is_absolute() || *relative.begin() == "..")
      fail("the constant in '{}' must lie under the graph's folder", file);
    return readFile(fs::path(path).parent_path() / relative);
  };
  const std::string text = readFile(path);
  return withContext(path, [&] { return parseModel(text, load); });
}

}  // namespace kiln
