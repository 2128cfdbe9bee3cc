#include "tools/cli/own_files.h"

#include <cctype>
#include <filesystem>

#include "lib/module/integrity.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/protected_files.h"

namespace kiln::cli {
namespace {

namespace fs = std::filesystem;

constexpr size_t kPeekedBytes = 1 << 16;

bool mentions(const std::string& path, std::string_view text) {
  return peekFile(path, 0, kPeekedBytes).find(text) != std::string::npos;
}

bool holdsDumpedGraph(const std::string& folder) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const bool isNumbered = std::isdigit(static_cast<unsigned char>(entry.path().filename().c_str()[0])) != 0;
    if (isNumbered && fileStartsWith(entry.path(), "after \"")) return true;
  }
  return false;
}

void protectEntries(const std::string& folder, const std::function<bool(const fs::path&)>& isForeign) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (isForeign(entry.path())) protectForeignFiles(entry.path());
  }
}

}  // namespace

void claimDefaultModule(const std::string& path) {
  if (!isKilnLibrary(path)) protectForeignFiles(path);
}

void claimDumpFolder(const std::string& path) {
  const bool isDump = holdsDumpedGraph(path);
  protectEntries(path, [&](const fs::path& entry) {
    if (entry.filename() == "report.html") return !mentions(entry, "<title>Kiln");
    return !isDump && (!fs::is_directory(entry) || entry.filename() == "kernels");
  });
}

void claimTrialFolder(const std::string& path) {
  protectEntries(path, [](const fs::path& entry) {
    if (entry.filename() == "trials.json") return !fileStartsWith(entry, R"({"start":[)");
    return entry.extension() == ".so" && !isKilnLibrary(entry);
  });
}

void requireTuningRecords(const std::string& path) {
  const std::string start = peekFile(path, 0, kPeekedBytes);
  const bool isBlank = start.find_first_not_of(" \t\r\n\xef\xbb\xbf") == std::string::npos;
  constexpr std::string_view kOpening =
      R"({"format":1,"schedules":)";  // All that a cut first record may hold.
  const bool isCutRecord = kOpening.starts_with(start) || start.starts_with(kOpening);
  const auto has = [&](const char* key) { return start.find(key) != std::string::npos; };
  if (isBlank || isCutRecord || (has(R"("schedules":)") && has(R"("workload":)"))) return;
  fail("'{}' holds something other than tuning records; give -o another name", path);
}

}  // namespace kiln::cli
