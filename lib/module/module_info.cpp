#include "lib/module/module_info.h"

#include <ar.h>
#include <elf.h>
#include <nlohmann/json.hpp>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "lib/runtime/format.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

using Json = nlohmann::json;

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

bool startsWith(const std::string& path, std::string_view magic) {
  std::string start(magic.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == magic;
}

struct Extent {
  uint64_t offset = 0, bytes = 0;
};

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

/// Of the object that follows the archive's index.
Extent lastSection(ModuleFile& file) {
  const auto index = file.get<ar_hdr>(SARMAG);
  const uint64_t indexBytes =
      std::strtoull(std::string(index.ar_size, sizeof index.ar_size).c_str(), nullptr, 10);
  const uint64_t object = SARMAG + sizeof(ar_hdr) + indexBytes + sizeof(ar_hdr);
  const Elf64_Ehdr header = elfHeaderAt(file, object, ET_REL);
  Extent last;
  for (int i = 0; i < header.e_shnum; ++i) {
    const auto section = file.get<Elf64_Shdr>(object + header.e_shoff + i * sizeof(Elf64_Shdr));
    if (object + section.sh_offset > last.offset) last = {object + section.sh_offset, section.sh_size};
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

DimInfo parseDim(const Json& dim) {
  if (dim.is_number()) return {"", dim, dim, dim};
  return {dim.at("name"), dim.at("min"), dim.at("typical"), dim.at("max")};
}

std::vector<PortInfo> parsePorts(const Json& ports) {
  std::vector<PortInfo> all;
  for (const Json& port : ports) {
    const std::optional<DType> dtype = parseDType(port.at("dtype").get<std::string>());
    if (!dtype) fail("the module's metadata names an unknown type; compile it again");
    PortInfo& info = all.emplace_back(PortInfo{port.at("name"), *dtype, {}, port.at("depends_on_data")});
    for (const Json& dim : port.at("shape")) info.dims.push_back(parseDim(dim));
  }
  return all;
}

ModuleInfo parseFields(const Json& root) {
  const Json& needs = root.at("requirements");
  const Json& memory = root.at("memory");
  ModuleInfo info{.kilnVersion = root.at("kiln_version"),
                  .target = root.at("target"),
                  .precision = root.at("precision"),
                  .triple = needs.at("triple"),
                  .cpuFeatures = needs.at("cpu_features"),
                  .libraries = needs.at("libraries"),
                  .inputs = parsePorts(root.at("inputs")),
                  .outputs = parsePorts(root.at("outputs")),
                  .weightBytes = memory.at("weight_bytes"),
                  .arenaBytes = memory.at("arena_bytes"),
                  .growingBuffers = memory.at("growing_buffers"),
                  .imageBytes = memory.value("image_bytes", int64_t{0})};
  for (const Json& kernel : root.at("kernels")) {
    info.kernels.push_back({kernel.at("name"), kernel.at("impl"), kernel.at("config"), kernel.at("nodes"),
                            kernel.at("flops"), kernel.at("bytes")});
  }
  for (const Json& option : root.at("options"))
    info.buildOptions.emplace_back(option.at("name"), option.at("value"));
  // The first modules of format 1 lack these.
  info.hasWeightsFile = needs.value("weights_file", false);
  info.cudaArchitectures = needs.value("cuda_architectures", std::vector<int>{});
  info.cudaDriver = needs.value("cuda_driver", 0);
  for (const Json& variant : root.value("variants", Json::array()))
    info.variants.push_back(variant.at("target"));
  return info;
}

}  // namespace

bool isStaticLibrary(const std::string& path) { return startsWith(path, ARMAG); }

bool looksLikeModule(const std::string& path) { return startsWith(path, ELFMAG) || isStaticLibrary(path); }

ModuleInfo readModuleInfo(const std::string& path) {
  return withContext(path, [&] {
    ModuleFile file(path);
    if (!looksLikeModule(path)) refuseForeignFile();
    const Extent payload = isStaticLibrary(path) ? lastSection(file) : lastSegment(file);
    if (payload.bytes < sizeof(Preamble)) refuseForeignFile();
    const auto header = file.get<Preamble>(payload.offset);
    if (header.magic != format::kMagic) refuseForeignFile();
    if (header.version != format::kVersion) {
      fail("the module has format version {}, and this Kiln reads version {}; use a newer Kiln",
           header.version, format::kVersion);
    }
    return parseModuleInfo(file.text(payload.offset + header.metadata.position, header.metadata.count));
  });
}

ModuleInfo parseModuleInfo(std::string json) {
  try {
    ModuleInfo info = parseFields(Json::parse(json));
    info.json = std::move(json);
    return info;
  } catch (const Json::exception&) {
    fail("the module's metadata is damaged; copy or compile it again");
  }
}

}  // namespace kiln
