#include "lib/object/object_file.h"

#include <llvm/Object/Archive.h>
#include <llvm/Object/ELFObjectFile.h>

#include "lib/runtime/checksum.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

namespace object = llvm::object;

void check(llvm::Error error) {
  if (!error) return;
  llvm::consumeError(std::move(error));
  fail("the module is cut short or damaged; copy or compile it again");
}

template <typename T>
T valueOf(llvm::Expected<T> result) {
  check(result.takeError());
  return std::move(*result);
}

llvm::MemoryBufferRef soleMember(llvm::MemoryBufferRef library) {
  const auto archive = valueOf(object::Archive::create(library));
  std::vector<llvm::MemoryBufferRef> members;
  llvm::Error error = llvm::Error::success();
  for (const object::Archive::Child& child : archive->children(error))
    members.push_back(llvm::expectedToOptional(child.getMemoryBufferRef()).value_or(llvm::MemoryBufferRef()));
  check(std::move(error));
  if (members.size() != 1) fail("this is not a Kiln module, but a library of {} objects", members.size());
  return members[0];
}

std::string_view nameOf(const object::SectionRef& section) { return valueOf(section.getName()); }

bool holdsPayload(const object::SectionRef& section) {
  return nameOf(section) == (section.getObject()->isELF() ? kElfPayloadSection : kCoffPayloadSection);
}

/// Whether it holds code or data that is loaded and never written.
bool holdsCode(const object::SectionRef& section) {
  if (!section.getObject()->isELF()) return section.isText() || nameOf(section) == kCoffConstantsSection;
  using namespace llvm::ELF;
  const object::ELFSectionRef elf(section);
  return elf.getType() == SHT_PROGBITS && (elf.getFlags() & (SHF_WRITE | SHF_ALLOC)) == SHF_ALLOC &&
         !holdsPayload(section);
}

std::vector<object::SectionRef> codeOf(const object::ObjectFile& file) {
  std::vector<object::SectionRef> sections;
  llvm::copy_if(file.sections(), std::back_inserter(sections), holdsCode);
  return sections;
}

}  // namespace

ObjectFile::ObjectFile(std::string_view bytes) {
  llvm::MemoryBufferRef buffer(bytes, "");
  if (bytes.starts_with(object::ArchiveMagic)) buffer = soleMember(buffer);
  memberName_ = buffer.getBufferIdentifier();
  file_ = valueOf(object::ObjectFile::createObjectFile(buffer));
  for (const object::SectionRef& section : file_->sections()) valueOf(section.getContents());
}

ObjectFile::~ObjectFile() = default;

bool ObjectFile::isForMicrocontroller() const { return file_->getArch() == llvm::Triple::arm; }

int64_t ObjectFile::loadedBytes() const {
  int64_t bytes = 0;
  for (const object::ELFSectionRef section : file_->sections()) {
    if ((section.getFlags() & llvm::ELF::SHF_ALLOC) != 0) bytes += static_cast<int64_t>(section.getSize());
  }
  return bytes;
}

FunctionPositions ObjectFile::functionPositions() const {
  const auto symbols = file_->symbols();
  const auto origin = llvm::find_if(symbols, [](const object::SymbolRef& symbol) {
    return valueOf(symbol.getName()) == "kiln_code_origin";
  });
  KILN_CHECK(origin != symbols.end());
  FunctionPositions positions;
  for (const object::SymbolRef& symbol : symbols) {
    // A later link keeps the distances within a section, and no others.
    if (valueOf(symbol.getType()) == object::SymbolRef::ST_Function &&
        valueOf(symbol.getSection()) == valueOf(origin->getSection())) {
      positions[valueOf(symbol.getName()).str()] =
          static_cast<int64_t>(valueOf(symbol.getAddress()) - valueOf(origin->getAddress()));
    }
  }
  return positions;
}

std::vector<format::Table<char>> ObjectFile::codeSections() const {
  std::vector<format::Table<char>> places;
  if (file_->isRelocatableObject()) return places;
  const auto sections = file_->sections();
  const auto payload = llvm::find_if(sections, holdsPayload);
  KILN_CHECK(payload != sections.end());
  for (const object::SectionRef& section : codeOf(*file_)) {
    places.push_back({static_cast<int64_t>(section.getAddress() - payload->getAddress()),
                      static_cast<int64_t>(section.getSize())});
  }
  return places;
}

uint64_t ObjectFile::codeChecksum() const {
  format::Checksum checksum;
  for (const object::SectionRef& section : codeOf(*file_)) {
    const llvm::StringRef contents = valueOf(section.getContents());
    checksum.add(contents.data(), std::ssize(contents));
  }
  return checksum.value();
}

}  // namespace kiln
