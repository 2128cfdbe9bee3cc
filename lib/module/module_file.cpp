#include "lib/module/module_file.h"

#include <ar.h>
#include <elf.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "lib/module/module_info.h"
#include "lib/runtime/checksum.h"
#include "lib/runtime/format.h"
#include "lib/runtime/weights_checksum.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/protected_files.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

struct Extent {
  uint64_t offset = 0, bytes = 0;
};

class ModuleFile {
 public:
  explicit ModuleFile(const std::string& path) : file_(path, std::ios::binary | std::ios::ate) {
    if (!file_) fail("cannot read it: {}", std::strerror(errno));
    size_ = file_.tellg();
  }

  void require(uint64_t offset, uint64_t bytes) const {
    if (offset > size_ || bytes > size_ - offset)
      fail("the module is cut short or damaged; copy or compile it again");
  }

  void forEachChunk(Extent extent,
                    const std::function<void(const std::string& chunk, int64_t offset)>& take) {
    constexpr uint64_t kChunkBytes = 1 << 18;
    require(extent.offset, extent.bytes);
    for (uint64_t done = 0; done < extent.bytes; done += kChunkBytes)
      take(text(extent.offset + done, std::min(kChunkBytes, extent.bytes - done)),
           static_cast<int64_t>(done));
  }

  uint64_t checksumOf(const std::vector<Extent>& extents) {
    format::Checksum checksum;
    for (const Extent extent : extents)
      forEachChunk(extent,
                   [&](const std::string& chunk, int64_t) { checksum.add(chunk.data(), std::ssize(chunk)); });
    return checksum.value();
  }

  bool holdsWeights(Extent extent, const format::Checksums& sums) {
    if (sums.mark == format::Checksums::kFirstMark) return checksumOf({extent}) == sums.weights;
    if (extent.bytes % format::kChecksumLine != 0) return false;
    uint64_t checksum = 0;
    forEachChunk(extent, [&](const std::string& chunk, int64_t offset) {
      checksum += format::weightsChecksum(chunk.data(), std::ssize(chunk), offset);
    });
    return checksum == sums.weights;
  }

  std::string text(uint64_t offset, uint64_t bytes) {
    require(offset, bytes);
    std::string result(bytes, '\0');
    file_.seekg(static_cast<std::streamoff>(offset)).read(result.data(), std::ssize(result));
    if (!file_) fail("cannot read it: {}", std::strerror(errno));
    return result;
  }

  template <typename T>
  T get(uint64_t offset) {
    T value;
    std::memcpy(&value, text(offset, sizeof(T)).data(), sizeof(T));
    return value;
  }

 private:
  std::ifstream file_;
  uint64_t size_ = 0;
};

[[noreturn]] void refuseForeignFile() {
  fail("this is not a Kiln module; `kiln compile` makes one from an ONNX model");
}

Elf64_Ehdr elfHeaderAt(ModuleFile& file, uint64_t offset, int type) {
  const auto header = file.get<Elf64_Ehdr>(offset);
  if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_type != type) refuseForeignFile();
  return header;
}

Extent lastSegment(ModuleFile& file) {
  const Elf64_Ehdr header = elfHeaderAt(file, 0, ET_DYN);
  Extent last;
  for (int i = 0; i < header.e_phnum; ++i) {
    const auto segment = file.get<Elf64_Phdr>(header.e_phoff + i * sizeof(Elf64_Phdr));
    file.require(segment.p_offset, segment.p_filesz);  // Loading a cut library ends in a signal.
    if (segment.p_type == PT_LOAD) last = {segment.p_offset, segment.p_filesz};
  }
  return last;
}

/// An archive's first member is its index.
uint64_t objectInArchive(ModuleFile& file) {
  const auto index = file.get<ar_hdr>(SARMAG);
  const uint64_t indexBytes =
      std::strtoull(std::string(index.ar_size, sizeof index.ar_size).c_str(), nullptr, 10);
  return SARMAG + sizeof(ar_hdr) + indexBytes + sizeof(ar_hdr);
}

/// Their offsets count from the start of the file.
std::vector<Elf64_Shdr> sectionsOf(ModuleFile& file, bool isStatic) {
  const uint64_t start = isStatic ? objectInArchive(file) : 0;
  const Elf64_Ehdr header = elfHeaderAt(file, start, isStatic ? ET_REL : ET_DYN);
  std::vector<Elf64_Shdr> sections;
  for (int i = 0; i < header.e_shnum; ++i)
    sections.emplace_back(file.get<Elf64_Shdr>(start + header.e_shoff + i * sizeof(Elf64_Shdr))).sh_offset +=
        start;
  return sections;
}

Extent lastSection(ModuleFile& file) {
  Extent last;
  for (const Elf64_Shdr& section : sectionsOf(file, true)) {
    if (section.sh_offset > last.offset) last = {section.sh_offset, section.sh_size};
  }
  file.require(last.offset, last.bytes);
  return last;
}

/// What the payload of every format starts with.
struct Preamble {
  uint64_t magic;
  int64_t version;
  format::Text metadata;
};
static_assert(offsetof(Preamble, metadata) == offsetof(format::Header, metadata));

Extent payloadOf(ModuleFile& file, const std::string& path) {
  if (!looksLikeModule(path)) refuseForeignFile();
  const Extent payload = isStaticLibrary(path) ? lastSection(file) : lastSegment(file);
  if (payload.bytes < sizeof(Preamble) || file.get<uint64_t>(payload.offset) != format::kMagic)
    refuseForeignFile();
  return payload;
}

std::vector<Extent> codeOf(ModuleFile& file, bool isStatic, Extent payload) {
  std::vector<Extent> code;
  for (const Elf64_Shdr& section : sectionsOf(file, isStatic)) {
    if (section.sh_offset != payload.offset && format::isCodeSection(section.sh_type, section.sh_flags))
      code.push_back({section.sh_offset, section.sh_size});
  }
  return code;
}

Checked verifyWeightsFile(const std::string& modulePath, uint64_t bytes, const format::Checksums& sums) {
  std::string mismatch;
  for (const std::string& path : weightsFilesBeside(modulePath)) {
    std::error_code error;
    const uint64_t size = fs::file_size(path, error);
    if (error) continue;
    if (size == bytes + format::kFingerprintBytes && ModuleFile(path).holdsWeights({0, bytes}, sums))
      return Checked::Everything;
    mismatch = path;
  }
  if (mismatch.empty()) return Checked::AllButMissingWeights;
  fail(
      "'{}' does not match its checksum: it is damaged, cut short or belongs to another module; copy or "
      "compile it again",
      mismatch);
}

}  // namespace

bool isStaticLibrary(const std::string& path) { return fileStartsWith(path, ARMAG); }

bool looksLikeModule(const std::string& path) {
  return fileStartsWith(path, ELFMAG) || isStaticLibrary(path);
}

bool isKilnLibrary(const std::string& path) try {
  ModuleFile file(path);
  // Firmware has no payload. It is one 32-bit object that Kiln names, with no date.
  constexpr std::string_view kFirmwareMember = "model.o/        0 ";
  if (isStaticLibrary(path) &&
      file.text(objectInArchive(file) - sizeof(ar_hdr), kFirmwareMember.size()) == kFirmwareMember &&
      file.get<Elf32_Ehdr>(objectInArchive(file)).e_machine == EM_ARM) {
    return true;
  }
  payloadOf(file, path);
  return true;
} catch (const UserError&) {
  return false;
}

std::string readMetadata(const std::string& path) {
  ModuleFile file(path);
  noteInput(path);
  const Extent payload = payloadOf(file, path);
  const auto header = file.get<Preamble>(payload.offset);
  if (header.version != format::kVersion) {
    fail("the module has format version {}, and this Kiln reads version {}; use a newer Kiln", header.version,
         format::kVersion);
  }
  return file.text(payload.offset + header.metadata.position, header.metadata.count);
}

std::vector<std::string> weightsFilesBeside(const std::string& modulePath) {
  std::error_code ignored;
  return {fs::path(modulePath).replace_extension(".weights"),
          fs::canonical(modulePath, ignored).replace_extension(".weights")};
}

Checked verifyChecksums(const std::string& path) {
  const ModuleInfo info = readModuleInfo(path);
  return withContext(path, [&] {
    ModuleFile file(path);
    const Extent payload = payloadOf(file, path);
    const uint64_t inside = info.hasWeightsFile ? 0 : info.weightBytes;
    const uint64_t weights = payload.offset + payload.bytes - inside;
    const uint64_t sumsAt = weights - sizeof(format::Checksums);
    const auto sums = file.get<format::Checksums>(sumsAt);
    // Damage to one of the two signs does not make it pass for an older module.
    const bool isMarked = sums.mark == format::Checksums::kMark || sums.mark == format::Checksums::kFirstMark;
    if (info.weightsChecksum.empty() && !isMarked) return Checked::Nothing;
    const auto require = [&](const char* part, bool matches) {
      if (!matches)
        fail("the module is damaged: its {} not match the checksum; copy or compile it again", part);
    };
    const Extent tables{payload.offset, sumsAt + offsetof(format::Checksums, tables) - payload.offset};
    require("tables do", file.checksumOf({tables}) == sums.tables);
    require("code does", file.checksumOf(codeOf(file, isStaticLibrary(path), payload)) == sums.code);
    if (info.hasWeightsFile) return verifyWeightsFile(path, info.weightBytes, sums);
    require("weights do", file.holdsWeights({weights, inside}, sums));
    return Checked::Everything;
  });
}

}  // namespace kiln
