#include "tools/segment/streams.h"

#include <cstring>
#include <random>

#include "tools/segment/system.h"

namespace kiln::segment {
namespace {

Stream open(const fs::path& path, const char* mode, std::string_view purpose) {
  constexpr unsigned kBufferBytes = 1 << 18;  // The default takes a system call for each 8 KB.
  Stream stream(openWithZlib(path, mode), gzclose);
  if (!stream) fail("cannot {} it: {}", purpose, std::strerror(errno));
  gzbuffer(stream.get(), kBufferBytes);
  return stream;
}

}  // namespace

Stream openToRead(const fs::path& path) { return open(path, "rb", "read"); }

// Labels come in long runs, which is all that the mode "R" looks for. "T" does not compress.
NewFile::NewFile(fs::path path, bool isGzipped)
    : path_(std::move(path)),
      partial_(path_.parent_path() / fmt::format(".kiln-{:08x}.partial", std::random_device()())),
      stream_(open(partial_, isGzipped ? "wbx1R" : "wbxT", "write")) {}

NewFile::~NewFile() {
  stream_.reset();
  std::error_code ignored;
  fs::remove(partial_, ignored);
}

void NewFile::write(const void* bytes, size_t count) {
  if (gzfwrite(bytes, 1, count, stream_.get()) != count) fail("cannot write it: {}", std::strerror(errno));
}

void NewFile::commit() {
  if (gzclose(stream_.release()) != Z_OK) fail("cannot write it: {}", std::strerror(errno));
  flushToDisk(partial_);
  std::error_code error;
  fs::rename(partial_, path_, error);
  if (error) fail("cannot write it: {}", error.message());
}

}  // namespace kiln::segment
