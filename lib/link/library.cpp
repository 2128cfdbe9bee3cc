#include "lib/link/library.h"

#include <elf.h>

#include <algorithm>
#include <span>

#include "lib/support/error.h"

namespace kiln {
namespace {

template <typename T>
std::span<T> tableAt(std::string& elf, uint64_t offset, size_t count) {
  return {reinterpret_cast<T*>(elf.data() + offset), count};
}

std::span<Elf64_Shdr> sectionsOf(std::string& elf) {
  const Elf64_Ehdr& header = tableAt<Elf64_Ehdr>(elf, 0, 1)[0];
  return tableAt<Elf64_Shdr>(elf, header.e_shoff, header.e_shnum);
}

Elf64_Phdr& lastSegmentOf(std::string& elf) {
  const Elf64_Ehdr& header = tableAt<Elf64_Ehdr>(elf, 0, 1)[0];
  Elf64_Phdr* last = nullptr;
  for (Elf64_Phdr& segment : tableAt<Elf64_Phdr>(elf, header.e_phoff, header.e_phnum)) {
    if (segment.p_type == PT_LOAD) last = &segment;
  }
  KILN_CHECK(last != nullptr && last->p_flags == PF_R && last->p_vaddr % Library::kHugePage == 0);
  return *last;
}

}  // namespace

FunctionPositions Library::functionPositions() {
  const std::span<Elf64_Shdr> sections = sectionsOf(bytes_);
  const auto symbols = std::ranges::find(sections, uint32_t{SHT_SYMTAB}, &Elf64_Shdr::sh_type);
  KILN_CHECK(symbols != sections.end());
  const char* names = bytes_.data() + sections[symbols->sh_link].sh_offset;
  const uint64_t payload = lastSegmentOf(bytes_).p_vaddr;
  FunctionPositions positions;
  for (const Elf64_Sym& symbol :
       tableAt<Elf64_Sym>(bytes_, symbols->sh_offset, symbols->sh_size / sizeof(Elf64_Sym))) {
    if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_shndx == SHN_UNDEF) continue;
    positions[names + symbol.st_name] = static_cast<int64_t>(symbol.st_value - payload);
  }
  return positions;
}

int64_t Library::makeRoomForPayload(int64_t payloadBytes) {
  Elf64_Phdr& segment = lastSegmentOf(bytes_);
  // The page cache maps a file with huge pages only where offset and address are both aligned to them.
  if (payloadBytes >= 4 * kHugePage) segment.p_align = kHugePage;
  segment.p_offset = (bytes_.size() + segment.p_align - 1) / segment.p_align * segment.p_align;
  segment.p_filesz = segment.p_memsz = payloadBytes;

  const std::span<Elf64_Shdr> sections = sectionsOf(bytes_);
  const auto section = std::ranges::find(sections, segment.p_vaddr, &Elf64_Shdr::sh_addr);
  KILN_CHECK(section != sections.end());
  section->sh_offset = segment.p_offset;
  section->sh_size = payloadBytes;
  return static_cast<int64_t>(segment.p_offset);
}

}  // namespace kiln
