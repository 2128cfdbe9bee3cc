#include "test/cuda_sim/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <new>

namespace kiln::sim {

GuardedMemory::GuardedMemory(size_t bytes, size_t alignment) : size_(bytes) {
  const size_t page = sysconf(_SC_PAGESIZE), usable = (bytes + page - 1) / page * page;
  mappedSize_ = usable + 2 * page;
  void* mapping = mmap(nullptr, mappedSize_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mapping_ = static_cast<unsigned char*>(mapping);
  mprotect(mapping_ + page, usable, PROT_READ | PROT_WRITE);
  data_ = mapping_ + page + (usable - bytes) / alignment * alignment;
}

GuardedMemory::~GuardedMemory() { munmap(mapping_, mappedSize_); }

void GuardedMemory::poison() const { std::memset(data_, 0xff, size_); }

}  // namespace kiln::sim
