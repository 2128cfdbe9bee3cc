#include "lib/runtime/parallel_checksum.h"

#include "lib/runtime/weights_checksum.h"

namespace kiln::runtime {
namespace {

// A thread takes about as long to start as to read a tenth of this.
constexpr int64_t kLeastPartBytes = 4 << 20;
// Fewer than these fill any memory's bandwidth.
constexpr int64_t kMostParts = 64;

struct Part {
  Span<const char> bytes;
  int64_t offset;
  uint64_t checksum;
  uintptr_t thread;
  bool hasThread;

  static void* read(void* self) {
    Part& part = *static_cast<Part*>(self);
    part.checksum = format::weightsChecksum(part.bytes.items, part.bytes.count, part.offset);
    return nullptr;
  }
};

}  // namespace

uint64_t parallelChecksum(Span<const char> bytes, int threads) {
  int64_t count = min(bytes.count / kLeastPartBytes, kMostParts);
  if (count > 1) count = min<int64_t>(count, threads > 0 ? threads : usableCores());
  Array<Part> parts;
  if (count <= 1 || !parts.allocate(count)) return format::weightsChecksum(bytes.items, bytes.count);

  const int64_t size = roundUp(bytes.count / count, format::kChecksumLine);
  for (int64_t i = 0; i < count; ++i) {
    Part& part = parts[i];
    part.bytes = {bytes.items + i * size, i + 1 < count ? size : bytes.count - i * size};
    part.offset = i * size;
    part.hasThread = i > 0 && startThread(part.thread, static_cast<int>(i), Part::read, &part);
  }
  uint64_t whole = 0;
  for (Part& part : parts) {
    if (part.hasThread) {
      joinThread(part.thread);
    } else {
      Part::read(&part);
    }
    whole += part.checksum;
  }
  return whole;
}

}  // namespace kiln::runtime
