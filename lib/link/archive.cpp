#include "lib/link/archive.h"

#include <llvm/ObjCopy/ConfigManager.h>
#include <llvm/ObjCopy/ObjCopy.h>
#include <llvm/Object/ArchiveWriter.h>

#include <exception>

#include "lib/support/error.h"
#include "lib/support/output_file.h"

namespace kiln {
namespace {

void check(llvm::Error error) {
  if (error) bug("cannot make the static library: {}", llvm::toString(std::move(error)));
}

class FileStream : public llvm::raw_ostream {
 public:
  explicit FileStream(AtomicFile& file) : raw_ostream(/*unbuffered=*/true), file_(file) {}

  std::exception_ptr failure;  ///< No exception may pass through LLVM.

 private:
  void write_impl(const char* bytes, size_t size) override {
    position_ += size;
    try {
      if (!failure) file_.write({bytes, size});
    } catch (const UserError&) {
      failure = std::current_exception();
    }
  }
  uint64_t current_pos() const override { return position_; }

  AtomicFile& file_;
  uint64_t position_ = 0;
};

}  // namespace

void writeArchive(AtomicFile& file, const std::vector<ArchiveMember>& members) {
  std::vector<llvm::NewArchiveMember> added;
  for (const auto& [name, object] : members) added.emplace_back(llvm::MemoryBufferRef(object, name));
  FileStream stream(file);
  check(llvm::writeArchiveToStream(stream, added, llvm::SymtabWritingMode::NormalSymtab,
                                   llvm::object::Archive::K_GNU, /*Deterministic=*/true, /*Thin=*/false));
  if (stream.failure) std::rethrow_exception(stream.failure);
}

std::string exportOnly(std::string_view object, const std::string& symbol, const std::string& exported) {
  namespace objcopy = llvm::objcopy;
  objcopy::ConfigManager config;
  check(config.Common.SymbolsToKeepGlobal.addMatcher(
      objcopy::NameOrPattern::create(symbol, objcopy::MatchStyle::Literal, nullptr)));
  config.Common.SymbolsToRename[symbol] = exported;
  auto binary = llvm::object::createBinary(llvm::MemoryBufferRef(object, exported));
  check(binary.takeError());
  std::string result;
  llvm::raw_string_ostream stream(result);
  check(objcopy::executeObjcopyOnBinary(config, **binary, stream));
  return result;
}

}  // namespace kiln
