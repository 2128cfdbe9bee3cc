#include "test/cuda_sim/images.h"

#include <link.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "lib/runtime/format.h"
#include "lib/support/error.h"

namespace kiln::sim {
namespace {

const format::Header& payloadAround(const void* pointer) {
  struct Search {
    uintptr_t address;
    const format::Header* found = nullptr;
  } search{reinterpret_cast<uintptr_t>(pointer)};
  const auto visit = [](dl_phdr_info* library, size_t, void* data) {
    auto& [address, found] = *static_cast<Search*>(data);
    for (const Elf64_Phdr& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
      const uintptr_t start = library->dlpi_addr + segment.p_vaddr;
      if (segment.p_type != PT_LOAD || address - start >= segment.p_memsz) continue;
      // A static library's payload starts on some page of its program's segment.
      constexpr uintptr_t kPage = 4096;
      for (uintptr_t page = address / kPage * kPage; page >= start && found == nullptr; page -= kPage) {
        const auto* header = reinterpret_cast<const format::Header*>(page);
        if (header->magic == format::kMagic) found = header;
      }
    }
    return 0;
  };
  dl_iterate_phdr(visit, &search);
  if (search.found == nullptr) fail("it runs only the cubins of Kiln's modules");
  return *search.found;
}

template <typename T>
std::span<const T> view(const format::Header& payload, format::Table<T> table) {
  return {reinterpret_cast<const T*>(reinterpret_cast<const char*>(&payload) + table.position),
          static_cast<size_t>(table.count)};
}

}  // namespace

Image identify(const void* image) {
  const auto* bytes = static_cast<const char*>(image);
  if (std::strncmp(bytes, ELFMAG, SELFMAG) != 0) return {false, bytes};
  const format::Header& payload = payloadAround(image);
  std::vector<format::Image> images;
  const auto add = [&](const format::Header& variant) {
    std::ranges::copy(view(payload, variant.images), std::back_inserter(images));
  };
  add(payload);
  std::ranges::for_each(view(payload, payload.laterVariants), add);
  for (const format::Image& cubin : images) {
    if (view(payload, cubin.bytes).data() != bytes) continue;
    for (const format::Image& ptx : images) {
      if (ptx.format == format::ImageFormat::Ptx && ptx.architecture == cubin.architecture &&
          std::ranges::equal(view(payload, ptx.kernels), view(payload, cubin.kernels)))
        return {true, view(payload, ptx.bytes).data()};
    }
  }
  fail("the module holds no PTX for its cubin");
}

}  // namespace kiln::sim
