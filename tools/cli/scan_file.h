// The JSON file that --scan names. docs/segmentation.md gives its keys.
#pragma once

#include <string>

#include "passes/graph/windows/scan_options.h"

namespace kiln::cli {

struct ScanFile {
  explicit ScanFile(const std::string& path);

  ScanOptions options;
  /// On one line. The module keeps it, since kiln-segment needs the labels' names and the reader.
  std::string text;
};

}  // namespace kiln::cli
