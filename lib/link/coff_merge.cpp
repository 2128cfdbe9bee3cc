// COFF keeps a relocation's addend in the bytes that it patches, so merging changes none of those: sections
// of a kind are put end to end, and their symbols and relocations move with them.
#include "lib/link/coff_merge.h"

#include <llvm/Object/COFF.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "lib/object/object_file.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

using namespace llvm::COFF;
using llvm::cantFail;
using llvm::object::coff_file_header;
using llvm::object::coff_relocation;
using llvm::object::coff_section;
using llvm::object::coff_symbol16;
using llvm::object::COFFObjectFile;

constexpr std::string_view kImportPrefix = "__imp_";
constexpr uint32_t kReadOnly = IMAGE_SCN_CNT_INITIALIZED_DATA | IMAGE_SCN_MEM_READ;

enum Kind : uint8_t { kCode, kConstants, kAddresses, kVariables, kUnwindCodes, kUnwindIndex, kPayload };

struct Section {
  std::string_view name;
  uint32_t flags;
  uint32_t alignment = 1;
  std::string bytes;
  std::vector<coff_relocation> relocations;
};

struct Place {
  Kind section;
  uint32_t offset;
};

template <typename T>
void append(std::string& bytes, const T& record) {
  bytes.append(reinterpret_cast<const char*>(&record), sizeof(record));
}

/// None for notes to a linker or a debugger.
std::optional<Kind> kindOf(const COFFObjectFile& object, const coff_section& section) {
  if ((section.Characteristics & (IMAGE_SCN_LNK_REMOVE | IMAGE_SCN_MEM_DISCARDABLE)) != 0)
    return std::nullopt;
  const llvm::StringRef name = cantFail(object.getSectionName(&section)).split('$').first;
  if (name == ".text") return kCode;
  if (name == ".data" || name == ".bss") return kVariables;
  if (name == ".xdata") return kUnwindCodes;
  if (name == ".pdata") return kUnwindIndex;
  if (name != ".rdata") bug("cannot merge the section {}", name.str());
  const auto isAddress = [](const coff_relocation& each) { return each.Type == IMAGE_REL_AMD64_ADDR64; };
  return std::ranges::any_of(object.getRelocations(&section), isAddress) ? kAddresses : kConstants;
}

class Merger {
 public:
  Merger() {
    // The origin is no function, or an incremental link could put a jump in its place.
    globals_["kiln_code_origin"] = addSymbol("kiln_code_origin", Place{kCode, 0});
    globals_["kiln_payload"] = addSymbol("kiln_payload", Place{kPayload, 0});
  }

  void add(std::string_view bytes) {
    const auto object = cantFail(COFFObjectFile::create({bytes, ""}));
    std::vector<std::optional<Place>> places;
    for (const llvm::object::SectionRef& section : object->sections())
      places.push_back(addSection(*object, *object->getCOFFSection(section)));
    const std::map<uint32_t, uint32_t> symbols = addSymbols(*object, places);
    for (const llvm::object::SectionRef& section : object->sections()) {
      const std::optional<Place> place = places[section.getIndex()];
      if (!place) continue;
      for (const coff_relocation& relocation : object->getRelocations(object->getCOFFSection(section)))
        addRelocation(*object, relocation, *place, symbols);
    }
  }

  MergedObject finish(const std::string& symbol, const std::string& exported) {
    coff_symbol16 entry = symbols_[globals_.at(symbol)];
    setName(entry, exported);
    entry.StorageClass = IMAGE_SYM_CLASS_EXTERNAL;
    symbols_.push_back(entry);
    std::vector<std::string> imports;
    for (const auto& [name, uses] : unresolved_) {
      if (!globals_.contains(name)) {
        if (!name.starts_with(kImportPrefix)) bug("nothing in the module defines {}", name);
        imports.push_back(name.substr(kImportPrefix.size()));
        globals_[name] = addSymbol(name, std::nullopt);
      }
      for (const auto& [section, index] : uses)
        sections_[section].relocations[index].SymbolTableIndex = globals_.at(name);
    }
    return {encode(), std::move(imports)};
  }

 private:
  std::optional<Place> addSection(const COFFObjectFile& object, const coff_section& section) {
    const std::optional<Kind> kind = kindOf(object, section);
    if (!kind) return std::nullopt;
    Section& merged = sections_[*kind];
    merged.alignment = std::max(merged.alignment, section.getAlignment());
    const auto offset = static_cast<uint32_t>(llvm::alignTo(merged.bytes.size(), section.getAlignment()));
    llvm::ArrayRef<uint8_t> contents;  // Empty for zeros.
    cantFail(object.getSectionContents(&section, contents));
    merged.bytes.resize(offset + section.SizeOfRawData);
    std::ranges::copy(contents, merged.bytes.begin() + offset);
    return Place{*kind, offset};
  }

  /// Returns the new index of each symbol that the object defines. Several objects may define one constant,
  /// and each keeps its own.
  std::map<uint32_t, uint32_t> addSymbols(const COFFObjectFile& object,
                                          const std::vector<std::optional<Place>>& places) {
    std::map<uint32_t, uint32_t> indices;
    for (const llvm::object::SymbolRef& each : object.symbols()) {
      const llvm::object::COFFSymbolRef symbol = object.getCOFFSymbol(each);
      if (symbol.getSectionNumber() <= 0 || !places[symbol.getSectionNumber() - 1]) continue;
      const auto [section, start] = *places[symbol.getSectionNumber() - 1];
      // A linker takes a symbol with a section's name for the start of the whole section.
      const std::string name = symbol.isSectionDefinition() ? "$part" : cantFail(each.getName()).str();
      const uint32_t index = addSymbol(name, Place{section, start + symbol.getValue()}, symbol.getType());
      indices[object.getSymbolIndex(symbol)] = index;
      if (symbol.isExternal()) globals_.try_emplace(name, index);
    }
    return indices;
  }

  void addRelocation(const COFFObjectFile& object, coff_relocation relocation, Place place,
                     const std::map<uint32_t, uint32_t>& symbols) {
    std::vector<coff_relocation>& relocations = sections_[place.section].relocations;
    relocation.VirtualAddress += place.offset;
    if (const auto own = symbols.find(relocation.SymbolTableIndex); own != symbols.end()) {
      relocation.SymbolTableIndex = own->second;
    } else {
      const auto name =
          cantFail(object.getSymbolName(cantFail(object.getSymbol(relocation.SymbolTableIndex))));
      unresolved_[name.str()].emplace_back(place.section, relocations.size());
    }
    relocations.push_back(relocation);
  }

  /// A local one, or with no place an undefined one.
  uint32_t addSymbol(const std::string& name, std::optional<Place> place, uint16_t type = 0) {
    coff_symbol16& symbol = symbols_.emplace_back(coff_symbol16{});
    setName(symbol, name);
    symbol.Value = place ? place->offset : 0;
    symbol.SectionNumber = place ? place->section + 1 : IMAGE_SYM_UNDEFINED;
    symbol.Type = type;
    symbol.StorageClass = place ? IMAGE_SYM_CLASS_STATIC : IMAGE_SYM_CLASS_EXTERNAL;
    return symbols_.size() - 1;
  }

  void setName(coff_symbol16& symbol, const std::string& name) {
    symbol.Name.Offset.Zeroes = 0;
    symbol.Name.Offset.Offset = sizeof(uint32_t) + names_.size();
    names_.append(name.c_str(), name.size() + 1);
  }

  /// Appends the section's relocations and contents to `file`, and returns its header.
  static coff_section encodeSection(const Section& section, std::string& file) {
    coff_section header{};
    std::ranges::copy(section.name, header.Name);
    header.Characteristics = section.flags | IMAGE_SCN_ALIGN_1BYTES * (llvm::Log2_32(section.alignment) + 1);
    if (!section.relocations.empty()) header.PointerToRelocations = file.size();
    header.NumberOfRelocations = std::min<size_t>(section.relocations.size(), UINT16_MAX);
    if (header.NumberOfRelocations == UINT16_MAX) {  // An entry before the others then counts them all.
      header.Characteristics |= IMAGE_SCN_LNK_NRELOC_OVFL;
      coff_relocation count{};
      count.VirtualAddress = section.relocations.size() + 1;
      append(file, count);
    }
    for (const coff_relocation& relocation : section.relocations) append(file, relocation);
    if (!section.bytes.empty()) header.PointerToRawData = file.size();
    header.SizeOfRawData = section.bytes.size();
    file += section.bytes;
    return header;
  }

  std::string encode() const {
    std::string file(sizeof(coff_file_header) + sections_.size() * sizeof(coff_section), '\0');
    coff_file_header header{};
    header.Machine = IMAGE_FILE_MACHINE_AMD64;
    header.NumberOfSections = sections_.size();
    header.PointerToSymbolTable = file.size();
    header.NumberOfSymbols = symbols_.size();
    for (const coff_symbol16& symbol : symbols_) append(file, symbol);
    append(file, llvm::support::ulittle32_t(sizeof(uint32_t) + names_.size()));
    file += names_;

    std::string headers;
    append(headers, header);
    for (const Section& section : sections_) append(headers, encodeSection(section, file));
    return file.replace(0, headers.size(), headers);
  }

  /// In the order of `Kind`.
  std::array<Section, kPayload + 1> sections_ = {{
      {".text", IMAGE_SCN_CNT_CODE | IMAGE_SCN_MEM_EXECUTE | IMAGE_SCN_MEM_READ},
      {kCoffConstantsSection, kReadOnly},
      {".rdata", kReadOnly},
      {".data", kReadOnly | IMAGE_SCN_MEM_WRITE},
      {".xdata", kReadOnly},
      {".pdata", kReadOnly},
      {kCoffPayloadSection, kReadOnly, 4096, std::string(1, '\0')},
  }};
  std::vector<coff_symbol16> symbols_;
  std::string names_;
  std::map<std::string, uint32_t> globals_;
  /// For each name, the relocations that wait for it.
  std::map<std::string, std::vector<std::pair<Kind, size_t>>> unresolved_;
};

}  // namespace

MergedObject mergeCoff(const std::vector<std::string_view>& objects, const std::string& symbol,
                       const std::string& exported) {
  Merger merger;
  for (const std::string_view object : objects) merger.add(object);
  return merger.finish(symbol, exported);
}

}  // namespace kiln
