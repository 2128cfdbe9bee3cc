#include "lib/link/library.h"

#include <elf.h>

#include <algorithm>
#include <span>

#include "lib/runtime/checksum.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

constexpr uint64_t kPage = 4096;

/// The tables of an ELF file, in place.
struct Elf {
  std::string& bytes;

  template <typename T>
  std::span<T> tableAt(uint64_t offset, size_t count) const {
    return {reinterpret_cast<T*>(bytes.data() + offset), count};
  }
  const Elf64_Ehdr& header() const { return tableAt<Elf64_Ehdr>(0, 1)[0]; }
  std::span<Elf64_Shdr> sections() const { return tableAt<Elf64_Shdr>(header().e_shoff, header().e_shnum); }

  std::unordered_map<std::string, Elf64_Sym> symbols() const {
    const std::span<Elf64_Shdr> all = sections();
    const auto table = std::ranges::find(all, uint32_t{SHT_SYMTAB}, &Elf64_Shdr::sh_type);
    KILN_CHECK(table != all.end());
    const char* names = bytes.data() + all[table->sh_link].sh_offset;
    std::unordered_map<std::string, Elf64_Sym> byName;
    for (const Elf64_Sym& symbol : tableAt<Elf64_Sym>(table->sh_offset, table->sh_size / sizeof(Elf64_Sym)))
      byName[names + symbol.st_name] = symbol;
    return byName;
  }

  Elf64_Shdr& payloadSection() const { return sections()[symbols().at("kiln_payload").st_shndx]; }

  std::vector<Elf64_Shdr> codeSections() const {
    const Elf64_Shdr* payload = &payloadSection();
    std::vector<Elf64_Shdr> found;
    for (const Elf64_Shdr& section : sections()) {
      if (&section != payload && format::isCodeSection(section.sh_type, section.sh_flags))
        found.push_back(section);
    }
    return found;
  }

  Elf64_Phdr& lastSegment() const {
    Elf64_Phdr* last = nullptr;
    for (Elf64_Phdr& segment : tableAt<Elf64_Phdr>(header().e_phoff, header().e_phnum)) {
      if (segment.p_type == PT_LOAD) last = &segment;
    }
    KILN_CHECK(last != nullptr && last->p_flags == PF_R && last->p_vaddr % Library::kHugePage == 0);
    return *last;
  }
};

}  // namespace

FunctionPositions Library::functionPositions() {
  const auto symbols = Elf{bytes_}.symbols();
  const Elf64_Sym& origin = symbols.at("kiln_code_origin");
  FunctionPositions positions;
  for (const auto& [name, symbol] : symbols) {
    // A later link keeps the distances within a section, and no others.
    if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_shndx == origin.st_shndx)
      positions[name] = static_cast<int64_t>(symbol.st_value - origin.st_value);
  }
  return positions;
}

std::vector<format::Table<char>> Library::codeSections() {
  const Elf elf{bytes_};
  std::vector<format::Table<char>> places;
  if (elf.header().e_type == ET_REL) return places;
  const uint64_t payload = elf.payloadSection().sh_addr;
  for (const Elf64_Shdr& section : elf.codeSections())
    places.push_back(
        {static_cast<int64_t>(section.sh_addr - payload), static_cast<int64_t>(section.sh_size)});
  return places;
}

uint64_t Library::codeChecksum() {
  format::Checksum checksum;
  for (const Elf64_Shdr& section : Elf{bytes_}.codeSections())
    checksum.add(bytes_.data() + section.sh_offset, static_cast<int64_t>(section.sh_size));
  return checksum.value();
}

void Library::makeRoomForPayload(int64_t payloadBytes) {
  const Elf elf{bytes_};
  const auto endAlignedTo = [&](uint64_t unit) { return (bytes_.size() + unit - 1) / unit * unit; };
  Elf64_Shdr& section = elf.payloadSection();
  section.sh_size = payloadBytes;
  if (elf.header().e_type == ET_REL) {
    section.sh_addralign = kPage;
    section.sh_offset = endAlignedTo(kPage);
  } else {
    Elf64_Phdr& segment = elf.lastSegment();
    // The page cache maps a file with huge pages only where offset and address are both aligned to them.
    if (payloadBytes >= 4 * kHugePage) segment.p_align = kHugePage;
    section.sh_offset = segment.p_offset = endAlignedTo(segment.p_align);
    segment.p_filesz = segment.p_memsz = payloadBytes;
  }
  bytes_.resize(section.sh_offset);
}

}  // namespace kiln
