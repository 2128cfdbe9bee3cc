#include "tools/cli/build_files.h"

#include <nlohmann/json.hpp>

#include <filesystem>

#include "lib/cache/sha256.h"
#include "lib/onnx/summary.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/text.h"
#include "tools/cli/compile_flags.h"

namespace kiln::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr int kManifestVersion = 1;

std::string escapedForMake(const std::string& path) {
  if (path.find_first_of("\n\r\t") != std::string::npos)
    fail("a depfile cannot name {}; rename the file", quote(path));
  std::string escaped;
  for (const char c : path) {
    if (c == ' ' || c == '#') escaped += '\\';
    if (c == '$') escaped += '$';
    escaped += c;
  }
  return escaped;
}

Json hashesOf(const Sources& sources) {
  Json externalData = Json::array(), constants = Json::array();
  for (const std::string& file : sources.externalData)
    externalData.push_back({{"name", fs::path(file).filename()}, {"sha256", sha256OfFile(file)}});
  for (const auto& [input, file] : sources.constants)
    constants.push_back({{"name", input}, {"sha256", sha256OfFile(file)}});
  return {
      {"model", {{"sha256", sha256OfFile(sources.model)}, {"external_data", externalData}}},
      {"constants", constants},
      {"tuning_records", sources.records.empty() ? Json() : Json{{"sha256", sha256OfFile(sources.records)}}}};
}

}  // namespace

Sources::Sources(const CompileArguments& arguments)
    : model(arguments.model), constants(constantFiles(arguments.flags)), records(arguments.records.path) {
  if (hasExtension(model, ".txt"))
    fail("--depfile and --manifest apply to ONNX files, and not to a dumped graph");
  externalData = summarizeModel(model).externalFiles;
}

std::string depfileFor(const std::string& module, const Sources& sources) {
  std::vector<std::string> files = {sources.model};
  files.insert(files.end(), sources.externalData.begin(), sources.externalData.end());
  for (const auto& [input, file] : sources.constants) files.push_back(file);
  if (!sources.records.empty()) files.push_back(sources.records);
  return fmt::format("{}: {}\n", escapedForMake(module), join(files, " \\\n  ", escapedForMake));
}

std::string manifestFor(const std::string& metadata, const Sources& sources) {
  Json manifest = {{"manifest_version", kManifestVersion}};
  manifest.update(hashesOf(sources));
  manifest.update(Json::parse(metadata));
  manifest.erase("kernels");
  return manifest.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace kiln::cli
