#include "lib/link/elf_envelope.h"

#include <llvm/Object/ELF.h>

#include "lib/support/error.h"

namespace kiln {
namespace {

using Elf = llvm::object::ELF64LEFile;

constexpr uint64_t kPage = 4096;

// LLVM only reads. Its headers lie in bytes that are the caller's to change.
Elf::Elf_Shdr& payloadSection(const Elf& elf) {
  for (const Elf::Elf_Shdr& section : llvm::cantFail(elf.sections())) {
    if (llvm::cantFail(elf.getSectionName(section)) == llvm::StringRef(kElfPayloadSection))
      return const_cast<Elf::Elf_Shdr&>(section);
  }
  bug("the library has no placeholder for its payload");
}

Elf::Elf_Phdr& lastSegment(const Elf& elf) {
  const Elf::Elf_Phdr* last = nullptr;
  for (const Elf::Elf_Phdr& segment : llvm::cantFail(elf.program_headers())) {
    if (segment.p_type == llvm::ELF::PT_LOAD) last = &segment;
  }
  KILN_CHECK(last != nullptr && last->p_flags == llvm::ELF::PF_R && last->p_vaddr % kHugePage == 0);
  return const_cast<Elf::Elf_Phdr&>(*last);
}

}  // namespace

Envelope envelopInElf(std::string bytes, int64_t payloadBytes) {
  const Elf elf = llvm::cantFail(Elf::create(bytes));
  Elf::Elf_Shdr& section = payloadSection(elf);
  section.sh_size = payloadBytes;
  if (elf.getHeader().e_type == llvm::ELF::ET_REL) {
    section.sh_addralign = kPage;
    section.sh_offset = llvm::alignTo(bytes.size(), kPage);
  } else {
    Elf::Elf_Phdr& segment = lastSegment(elf);
    // The page cache maps a file with huge pages only where offset and address are both aligned to them.
    if (payloadBytes >= 4 * kHugePage) segment.p_align = kHugePage;
    segment.p_offset = llvm::alignTo(bytes.size(), segment.p_align);
    section.sh_offset = segment.p_offset;
    segment.p_filesz = payloadBytes;
    segment.p_memsz = payloadBytes;
  }
  bytes.resize(section.sh_offset);
  return {std::move(bytes)};
}

}  // namespace kiln
