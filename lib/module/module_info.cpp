#include "lib/module/module_info.h"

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

Elf64_Phdr findPayload(ModuleFile& file) {
  const auto header = file.get<Elf64_Ehdr>(0);
  if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_type != ET_DYN) refuseForeignFile();
  Elf64_Phdr last{};
  for (int i = 0; i < header.e_phnum; ++i) {
    const auto segment = file.get<Elf64_Phdr>(header.e_phoff + i * sizeof(Elf64_Phdr));
    file.require(segment.p_offset, segment.p_filesz);  // Loading a cut library ends in a signal.
    if (segment.p_type == PT_LOAD) last = segment;
  }
  if (last.p_filesz < sizeof(format::Header) || file.get<uint64_t>(last.p_offset) != format::kMagic)
    refuseForeignFile();
  return last;
}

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
                  .growingBuffers = memory.at("growing_buffers")};
  for (const Json& kernel : root.at("kernels")) {
    info.kernels.push_back({kernel.at("name"), kernel.at("impl"), kernel.at("config"), kernel.at("nodes"),
                            kernel.at("flops"), kernel.at("bytes")});
  }
  for (const Json& option : root.at("options"))
    info.buildOptions.emplace_back(option.at("name"), option.at("value"));
  return info;
}

}  // namespace

bool looksLikeModule(const std::string& path) {
  char start[SELFMAG] = {};
  std::ifstream(path, std::ios::binary).read(start, SELFMAG);
  return std::memcmp(start, ELFMAG, SELFMAG) == 0;
}

ModuleInfo readModuleInfo(const std::string& path) {
  return withContext(path, [&] {
    ModuleFile file(path);
    if (!looksLikeModule(path)) refuseForeignFile();
    const Elf64_Phdr payload = findPayload(file);
    const auto header = file.get<format::Header>(payload.p_offset);
    if (header.version != format::kVersion) {
      fail("the module has format version {}, and this Kiln reads version {}; use a newer Kiln",
           header.version, format::kVersion);
    }
    return parseModuleInfo(file.text(payload.p_offset + header.metadata.position, header.metadata.count));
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
