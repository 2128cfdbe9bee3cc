// Files that may be gzipped.
#pragma once

#include <zlib.h>

#include <memory>

#include "tools/segment/errors.h"

namespace kiln::segment {

using Stream = std::unique_ptr<gzFile_s, decltype(&gzclose)>;

/// Its first bytes tell whether it is gzipped, whatever its name.
Stream openToRead(const fs::path& path);

/// Appears under its name whole, or not at all.
class NewFile {
 public:
  NewFile(fs::path path, bool isGzipped);
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;
  ~NewFile();

  void write(const void* bytes, size_t count);
  void commit();

 private:
  fs::path path_, partial_;
  Stream stream_;
};

}  // namespace kiln::segment
