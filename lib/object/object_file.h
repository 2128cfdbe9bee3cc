// The machine code of a module, in any object format, as LLVM reads it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "lib/runtime/format.h"

namespace llvm::object {
class ObjectFile;
}

namespace kiln {

constexpr std::string_view kElfPayloadSection = ".kiln.payload";
constexpr std::string_view kCoffPayloadSection = ".kiln";
/// Windows's loader writes addresses into .rdata, so constants that hold none have a section of their own.
constexpr std::string_view kCoffConstantsSection = ".const";

/// Where each function lies in memory, in bytes from the runtime's `kiln_code_origin`.
using FunctionPositions = std::unordered_map<std::string, int64_t>;

/// Bytes that are not what they should be are a UserError.
class ObjectFile {
 public:
  /// Refers to `bytes`: an object, a shared library, or a static library of one object.
  explicit ObjectFile(std::string_view bytes);
  ~ObjectFile();

  /// The object's name in its static library.
  const std::string& memberName() const { return memberName_; }
  bool isForMicrocontroller() const;
  /// What the sections of an ELF object take in memory.
  int64_t loadedBytes() const;

  FunctionPositions functionPositions() const;
  /// Where the code and the constants will lie, from the payload. None in an object, which a linker changes.
  std::vector<format::Table<char>> codeSections() const;
  /// Of the code and the constants, in an object too.
  uint64_t codeChecksum() const;

 private:
  std::string memberName_;
  std::unique_ptr<llvm::object::ObjectFile> file_;
};

}  // namespace kiln
