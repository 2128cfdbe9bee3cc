#include "test/fuzz/targets.h"

#include <fstream>

#include "lib/graph/text.h"
#include "lib/module/integrity.h"
#include "lib/module/module_info.h"
#include "lib/module/tensor_files.h"
#include "lib/onnx/importer.h"
#include "lib/onnx/summary.h"
#include "lib/support/error.h"
#include "lib/support/temporary_folder.h"
#include "lib/tune/records.h"

namespace kiln::test {
namespace {

// Not `writeFile`, which waits for the disk.
std::string asFile(const char* name, std::string_view bytes) {
  static const TemporaryFolder folder;
  std::ofstream(folder.file(name), std::ios::binary) << bytes;
  return folder.file(name);
}

void orRefused(const std::function<void()>& action) {
  try {
    action();
  } catch (const UserError&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }
}

void importer(std::string_view bytes) {
  const std::string path = asFile("model.onnx", bytes);
  orRefused([&] { summarizeModel(path); });
  orRefused([&] { verify(importModel(path).graph); });
}

void tensors(std::string_view bytes) {
  orRefused([&] { readTensorFile(asFile("tensor.pb", bytes)); });
}

void graphText(std::string_view bytes) {
  orRefused([&] {
    const ParsedModel parsed = parseModel(bytes);
    verify(parsed.model.graph);
    GraphText(parsed.model.graph).file(parsed.model.outputNames, parsed.lastPass);
  });
}

void records(std::string_view bytes) {
  orRefused([&] {
    tune::parseRecords(std::string(bytes), "records", "cpu:x86-64-v3 fp32", [](const std::string&) {});
  });
}

void metadata(std::string_view bytes) {
  orRefused([&] {
    if (bytes.starts_with('{')) {
      parseModuleInfo(std::string(bytes));
    } else if (const std::string path = asFile("module.so", bytes); isKilnLibrary(path)) {
      verifyChecksums(path);
    }
  });
}

}  // namespace

const std::map<std::string, FuzzTarget>& fuzzTargets() {
  static const std::map<std::string, FuzzTarget> targets = {{"importer", importer},
                                                            {"tensors", tensors},
                                                            {"graph-text", graphText},
                                                            {"records", records},
                                                            {"metadata", metadata}};
  return targets;
}

}  // namespace kiln::test
