#include "tools/cli/build_files.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <filesystem>

#include "lib/cache/sha256.h"
#include "lib/onnx/summary.h"
#include "lib/support/error.h"
#include "lib/support/file_formats.h"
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

Json hashesOf(const ModelFiles& model) {
  Json externalData = Json::array();
  for (const std::string& file : model.externalData)
    externalData.push_back({{"name", fs::path(file).filename()}, {"sha256", sha256OfFile(file)}});
  return {{"sha256", sha256OfFile(model.path)}, {"external_data", externalData}};
}

Json hashesOf(const Sources& sources) {
  Json constants = Json::array();
  for (const auto& [input, file] : sources.constants)
    constants.push_back({{"name", input}, {"sha256", sha256OfFile(file)}});
  Json hashes = {
      {"model", hashesOf(sources.model)},
      {"constants", constants},
      {"tuning_records", sources.records.empty() ? Json() : Json{{"sha256", sha256OfFile(sources.records)}}}};
  for (const ModelFiles& member : sources.ensemble) hashes["ensemble"].push_back(hashesOf(member));
  return hashes;
}

}  // namespace

ModelFiles::ModelFiles(const std::string& path) : path(path) {
  if (hasExtension(path, ".txt"))
    fail("--depfile and --manifest apply to ONNX files, and not to a dumped graph");
  externalData = summarizeModel(path).externalFiles;
}

Sources::Sources(const CompileArguments& arguments)
    : model(arguments.model),
      ensemble(arguments.flags.windows.ensemble.begin(), arguments.flags.windows.ensemble.end()),
      constants(constantFiles(arguments.flags)),
      records(arguments.records.path),
      scan(arguments.flags.windows.scan) {}

std::string depfileFor(const std::string& module, const Sources& sources) {
  std::vector<std::string> files;
  const auto add = [&](const ModelFiles& model) {
    files.push_back(model.path);
    files.insert(files.end(), model.externalData.begin(), model.externalData.end());
  };
  add(sources.model);
  std::ranges::for_each(sources.ensemble, add);
  for (const auto& [input, file] : sources.constants) files.push_back(file);
  if (!sources.records.empty()) files.push_back(sources.records);
  if (!sources.scan.empty()) files.push_back(sources.scan);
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
