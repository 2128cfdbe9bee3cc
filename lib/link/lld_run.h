#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lib/support/signals.h"
#include "lib/support/temporary_folder.h"

namespace kiln {

/// One run of lld in this process, with its files in a folder of their own.
class LldRun {
 public:
  /// Where to write an input.
  std::string addInput(const std::string& name) { return inputs_.emplace_back(folder_.file(name)); }
  std::string scratchFile(const std::string& name) const { return folder_.file(name); }

  /// The first argument names one of lld's programs. `outputFlag` goes before the path of the output, whose
  /// file has `outputName`. Returns the output.
  std::string link(std::vector<std::string> arguments, const std::string& outputFlag,
                   const std::string& outputName) const;

 private:
  DeferredSignals untilTheFolderIsGone_;
  TemporaryFolder folder_;
  std::vector<std::string> inputs_;
};

}  // namespace kiln
