// Which files make up each scan, and where its results go.
#pragma once

#include <map>
#include <vector>

#include "tools/segment/errors.h"

namespace kiln::segment {

struct Case {
  fs::path stem;  ///< Its files' path, without the channel's number and the extension.
  std::multimap<int, fs::path> channels;
  fs::path labels;

  /// In order. Fails if a number is missing, or is there twice.
  std::vector<fs::path> files() const;
  fs::path volumes() const;
  bool isGzipped() const;
};

/// `input` and `output` are files or folders. In a folder, CASE_0000.nii.gz is a scan's first channel, and a
/// file with no such number is a scan of its own. Makes the output's folder.
std::vector<Case> findCases(const fs::path& input, const fs::path& output, int64_t channels);

}  // namespace kiln::segment
