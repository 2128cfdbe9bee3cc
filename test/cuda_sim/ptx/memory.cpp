#include "test/cuda_sim/ptx/memory.h"

#include <cstdlib>
#include <cstring>

#include "lib/support/error.h"

namespace kiln::ptx {

uint64_t GlobalMemory::allocate(size_t bytes) {
  constexpr size_t kAlignment = 256;  // That of cuMemAlloc.
  // The gap at the end keeps a small overrun from landing in the next allocation.
  void* storage = std::aligned_alloc(kAlignment, (bytes / kAlignment + 16) * kAlignment);
  if (storage == nullptr) throw std::bad_alloc();
  std::memset(storage, 0xff, bytes);
  allocatedBytes_ += bytes;
  return allocations_.emplace(reinterpret_cast<uint64_t>(storage), Allocation{{storage, std::free}, bytes})
      .first->first;
}

bool GlobalMemory::release(uint64_t address) {
  const auto allocation = allocations_.extract(address);
  if (!allocation.empty()) allocatedBytes_ -= allocation.mapped().bytes;
  return !allocation.empty();
}

GlobalMemory::Range GlobalMemory::rangeAt(uint64_t address) const {
  const auto found = allocations_.lower_bound(address);
  return found == allocations_.end() ? Range{} : Range{found->first, found->first + found->second.bytes};
}

void SharedMemory::startBlock() {
  std::ranges::fill(data_, 0xff);
  passBarrier();
}

void SharedMemory::passBarrier() {
  std::ranges::fill(writers_, kNobody);
  std::ranges::fill(readers_, kNobody);
}

void SharedMemory::refuse(uint32_t address, int bytes, uint16_t thread) const {
  if (address % bytes != 0) fail("an access of {} bytes to shared memory is misaligned", bytes);
  if (uint64_t{address} + bytes > data_.size())
    fail("byte {} lies past the {} bytes of shared memory", address + bytes - 1, data_.size());
  fail("{} races with another thread for byte {} of shared memory",
       thread == kSeveral ? "a warp" : fmt::format("thread {}", thread), address);
}

}  // namespace kiln::ptx
