// The weights on the host: at the payload's end, or in a file that the module maps.
#pragma once

#include "lib/runtime/error.h"
#include "lib/runtime/shared_state.h"

namespace kiln::runtime {

/// A context's hold on the weights. Each checks the file that it is given, and all share one mapping.
class HeldWeights {
 public:
  bool open(const KilnOptions& options, Error& error);
  /// Fails if something has written over the mapped file.
  bool areUnchanged(Error& error) const;
  /// Of the file that `open` found, or null for weights that are in the module.
  const char* path() const;

 private:
  struct Mapping {
    using Key = int;
    bool open(Key, Error& error, Span<const char>* file);
    ~Mapping();
    bool isChecked = false;
  };
  bool openFile(const KilnOptions& options, Error& error);

  Shared<Mapping> mapping_;
  PathText path_;
};

/// For a context that holds them.
Span<const char> hostWeights();

/// Compares the module's code and tables with their checksums, where the options ask for that.
bool checkModule(const KilnOptions& options, Error& error);

}  // namespace kiln::runtime
