// Tuning records: JSON Lines, appended as they come, so that a kill loses nothing and files merge by
// concatenation.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lib/graph/graph.h"

namespace kiln::tune {

constexpr int kRecordFormat = 1;
/// Raised when a knob changes its meaning, which makes earlier records stale.
constexpr int kScheduleVersion = 1;

struct Variant {
  std::string impl;
  Config config;
  auto operator<=>(const Variant&) const = default;
};

/// As --force-impl takes it.
inline std::string toString(const Variant& variant) {
  return variant.impl + (variant.config.empty() ? "" : ":" + kiln::toString(variant.config));
}

struct Record {
  enum class Kind : uint8_t {
    Trial,   ///< One measurement.
    Failed,  ///< It crashed, hung or gave a wrong answer.
    Kept,    ///< What to compile with. Of several for a workload, the last counts.
  };
  Kind kind;
  std::string target, workload;
  Variant variant;
  double ratio = 1;  ///< Its time over that of the variant which tuning started from.
  double noise = 0;  ///< The standard error of `ratio`.
  std::string failure;
  std::string start;   ///< The variant that `ratio` compares with.
  int threads = 0;     ///< The CPU threads that it was tuned for; 0 for a GPU, or if the record does not say.
  std::string device;  ///< The OpenCL device that it was tuned on, which the target does not tell.
};

using Warn = std::function<void(const std::string&)>;

/// The records for `target`. Lines that are damaged, stale or for another target are skipped with a warning.
/// So are those of another device than the last one named. A record for some of a CUDA target's architectures
/// counts, but comes before the target's own.
std::vector<Record> readRecords(const std::string& path, const std::string& target, const Warn& warn);
/// The same of a file's text. Warnings begin with `source`.
std::vector<Record> parseRecords(const std::string& text, const std::string& source,
                                 const std::string& target, const Warn& warn);
void appendRecords(const std::string& path, const std::vector<Record>& records);

/// The text of built_in_records.jsonl.
std::string builtInRecords();

}  // namespace kiln::tune
