// Global and shared memory, which check every access. Both start as NaNs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

namespace kiln::ptx {

enum class Use : uint8_t { Read, Write };

/// Where the other state spaces lie among generic addresses. A global address is the host's.
constexpr uint64_t kSharedWindow = uint64_t{1} << 60, kLocalWindow = uint64_t{2} << 60;

class GlobalMemory {
 public:
  struct Range {
    uint64_t begin = 0, end = 0;

    bool holds(uint64_t address, uint64_t bytes) const {
      return address >= begin && address <= end && bytes <= end - address;
    }
  };

  uint64_t allocate(size_t bytes);
  /// Whether an allocation began there.
  bool release(uint64_t address);
  /// The last allocation that begins at or before `address`, or an empty range.
  Range rangeAt(uint64_t address) const;

  int64_t allocationCount() const { return std::ssize(allocations_); }
  uint64_t allocatedBytes() const { return allocatedBytes_; }

 private:
  struct Allocation {
    std::unique_ptr<void, void (*)(void*)> storage;
    size_t bytes;
  };
  std::map<uint64_t, Allocation, std::greater<>> allocations_;
  uint64_t allocatedBytes_ = 0;
};

/// A block's. It knows which thread has read or written each byte since the last barrier, and so finds every
/// race, in whatever order the threads run.
class SharedMemory {
 public:
  /// Stands for several threads, such as the warp of an `ldmatrix`.
  static constexpr uint16_t kSeveral = 0xffff;

  explicit SharedMemory(size_t bytes) : data_(bytes), writers_(bytes, kNobody), readers_(bytes, kNobody) {}

  void startBlock();
  void passBarrier();

  template <int bytes, Use use>
  uint8_t* access(uint32_t address, uint16_t thread) {
    if (address % bytes != 0 || uint64_t{address} + bytes > data_.size()) refuse(address, bytes, thread);
    uint16_t* __restrict writers = &writers_[address];
    uint16_t* __restrict readers = &readers_[address];
    const auto isOther = [=](uint16_t who) -> uint16_t {
      return who != kNobody && who != thread ? kSeveral : 0;
    };
    uint16_t races = 0;
#pragma clang loop unroll(disable) vectorize_width(bytes)
    for (int i = 0; i < bytes; ++i) {
      races |= isOther(writers[i]);
      if constexpr (use == Use::Write) {
        races |= isOther(readers[i]);
        writers[i] = thread;
      } else {
        readers[i] = thread | isOther(readers[i]);
      }
    }
    if (races != 0) refuse(address, bytes, thread);
    return &data_[address];
  }

 private:
  static constexpr uint16_t kNobody = 0x8080;  // Equal bytes make filling quick.

  [[noreturn]] void refuse(uint32_t address, int bytes, uint16_t thread) const;

  std::vector<uint8_t> data_;
  std::vector<uint16_t> writers_, readers_;
};

}  // namespace kiln::ptx
