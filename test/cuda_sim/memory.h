// Memory that starts as NaNs and ends at a page that no access survives.
#pragma once

#include <cstddef>

namespace kiln::sim {

class GuardedMemory {
 public:
  GuardedMemory(size_t bytes, size_t alignment);
  GuardedMemory(const GuardedMemory&) = delete;
  ~GuardedMemory();

  unsigned char* data() const { return data_; }
  size_t size() const { return size_; }
  void poison() const;

 private:
  size_t size_, mappedSize_;
  unsigned char *mapping_, *data_;
};

}  // namespace kiln::sim
