#include "lib/link/coff_envelope.h"

#include <llvm/Object/COFF.h>

#include "lib/support/error.h"

namespace kiln {
namespace {

using llvm::object::coff_section;
using llvm::object::COFFObjectFile;

// LLVM only reads. Its headers lie in bytes that are the caller's to change.
template <typename T>
T& editable(const T* header) {
  return *const_cast<T*>(header);
}

coff_section& sectionFromEnd(const COFFObjectFile& file, int32_t distance, std::string_view name) {
  const coff_section* section = llvm::cantFail(file.getSection(file.getNumberOfSections() - distance));
  KILN_CHECK(llvm::cantFail(file.getSectionName(section)) == llvm::StringRef(name));
  return editable(section);
}

}  // namespace

Envelope envelopInCoffObject(std::string bytes, int64_t payloadBytes) {
  const auto file = llvm::cantFail(COFFObjectFile::create({bytes, ""}));
  coff_section& payload = sectionFromEnd(*file, 0, kCoffPayloadSection);
  payload.SizeOfRawData = payloadBytes;
  bytes.resize(payload.PointerToRawData);
  return {std::move(bytes)};
}

Envelope envelopInDll(std::string bytes, int64_t payloadBytes) {
  const auto file = llvm::cantFail(COFFObjectFile::create({bytes, ""}));
  auto& header = editable(file->getPE32PlusHeader());
  KILN_CHECK(header.FileAlignment == header.SectionAlignment);
  coff_section& payload = sectionFromEnd(*file, 1, kCoffPayloadSection);
  coff_section& relocations = sectionFromEnd(*file, 0, ".reloc");

  const auto paddedBytes = static_cast<uint32_t>(llvm::alignTo(payloadBytes, header.FileAlignment));
  std::string after =
      std::string(paddedBytes - payloadBytes, '\0') + bytes.substr(relocations.PointerToRawData);
  const uint32_t growth = paddedBytes - payload.SizeOfRawData;
  payload.VirtualSize = payloadBytes;
  payload.SizeOfRawData = paddedBytes;
  relocations.VirtualAddress += growth;
  relocations.PointerToRawData += growth;
  editable(file->getDataDirectory(llvm::COFF::BASE_RELOCATION_TABLE)).RelativeVirtualAddress += growth;
  header.SizeOfInitializedData += growth;
  header.SizeOfImage += growth;
  bytes.resize(payload.PointerToRawData);
  return {std::move(bytes), std::move(after)};
}

}  // namespace kiln
