// A workload is a node as selection sees it, before alter-op-layout rewrites it. Tuning and compiling both
// look at that point, so a record is found again whatever the rewrite does.
#pragma once

#include <map>

#include "lib/driver/options.h"
#include "lib/tune/records.h"

namespace kiln::tune {

/// The op, its operands' types and its attributes. A symbol counts by its typical size, not its name.
std::string workloadKey(const Node& node);
/// The architecture and the precision, since both decide what is fastest.
std::string targetKey(const Target& target);
/// A record's `threads`. Records for the nearest count win, so that a file serves any machine.
int tunedThreads(const Target& target);

/// Whether selection could choose `variant` for `node`. A record is input, and may hold anything.
bool isLegal(const Variant& variant, const Node& node, const Backend& backend,
             const SelectionOptions& selection);

/// Makes a compile prefer the records that ship with Kiln to its estimates. Those that do not apply are
/// passed over in silence, since the user never asked for them.
void followBuiltInRecords(CompileOptions& options, const std::string& text = builtInRecords());

/// Makes a compile follow a file of records, and for other workloads whatever it followed before.
class RecordedChoices {
 public:
  /// `options` then refers to this object. With `required`, a workload with no record is an error.
  RecordedChoices(const std::string& path, bool required, CompileOptions& options, Warn warn);
  RecordedChoices(const RecordedChoices&) = delete;
  RecordedChoices& operator=(const RecordedChoices&) = delete;

  /// After the compile.
  int64_t workloads() const { return std::ssize(covers_); }
  int64_t covered() const;

 private:
  std::optional<Choice> find(const Node& node);

  std::string path_;
  bool required_;
  Warn warn_;
  std::unique_ptr<Backend> backend_;
  SelectionOptions selection_;
  std::map<std::string, Variant> kept_;
  std::map<std::string, bool> covers_;
};

}  // namespace kiln::tune
