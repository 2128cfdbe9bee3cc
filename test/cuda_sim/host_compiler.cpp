#include "test/cuda_sim/host_compiler.h"

#include <dlfcn.h>
#include <link.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <span>
#include <vector>

#include "lib/runtime/format.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/parallel.h"
#include "lib/support/text.h"

namespace kiln::sim {
namespace {

namespace fs = std::filesystem;

struct Payload {
  const format::Header* header = nullptr;

  template <typename T>
  std::span<const T> view(format::Table<T> table) const {
    return {reinterpret_cast<const T*>(reinterpret_cast<const char*>(header) + table.position),
            static_cast<size_t>(table.count)};
  }
  std::string text(format::Text text) const { return {view(text).begin(), view(text).end()}; }
};

Payload payloadAround(const void* pointer) {
  struct Search {
    uintptr_t address;
    Payload found;
  } search{reinterpret_cast<uintptr_t>(pointer)};
  const auto visit = [](dl_phdr_info* library, size_t, void* data) {
    auto& [address, found] = *static_cast<Search*>(data);
    for (const Elf64_Phdr& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
      const uintptr_t start = library->dlpi_addr + segment.p_vaddr;
      if (segment.p_type != PT_LOAD || address - start >= segment.p_memsz) continue;
      // A static library's payload starts on some page of its program's segment.
      constexpr uintptr_t kPage = 4096;
      for (uintptr_t page = address / kPage * kPage; page >= start && found.header == nullptr;
           page -= kPage) {
        const auto* header = reinterpret_cast<const format::Header*>(page);
        if (header->magic == format::kMagic) found.header = header;
      }
    }
    return 0;
  };
  dl_iterate_phdr(visit, &search);
  if (search.found.header == nullptr) fail("it runs only Kiln's modules");
  return search.found;
}

fs::path ownFolder() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&ownFolder), &info);
  return fs::absolute(info.dli_fname).parent_path();
}

fs::path cacheFolder() {
  std::error_code ignored;
  const fs::path beside = ownFolder() / "cache";
  fs::create_directories(beside, ignored);
  if (access(beside.c_str(), W_OK) == 0) return beside;
  static const TemporaryFolder ofThisProcess;
  return ofThisProcess.path();
}

void execute(std::vector<std::string> words) {
  std::vector<char*> argv;
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  pid_t child = 0;
  int status = -1;
  if (posix_spawn(&child, argv[0], nullptr, nullptr, argv.data(), environ) == 0) waitpid(child, &status, 0);
  if (status != 0) fail("this failed: {}", join(words, " "));
}

std::vector<std::string> compilerCommand() {
  std::vector<std::string> words = {KILN_CLANGXX,
                                    "-std=c++20",
                                    "-O2",
                                    "-w",
                                    "-shared",
                                    "-fPIC",
                                    "-fuse-ld=lld",
                                    "-nostdlib++",
                                    "-fno-exceptions",
                                    "-fno-strict-aliasing",
                                    "-ffp-contract=off",
                                    "-fno-math-errno"};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) words.emplace_back("-march=x86-64-v3");
#endif
  return words;
}

/// Returns the path of a library with an Entry for each kernel of `source`.
std::string compileSource(const Payload& payload, const format::Image& source) {
  std::string text = payload.text(source.bytes);
  for (const int32_t kernel : payload.view(source.kernels)) {
    text += fmt::format("EXPORT({})\n", payload.text(payload.view(payload.header->kernels)[kernel].name));
  }
  std::vector<std::string> words = compilerCommand();
  const std::string prelude = ownFolder() / "prelude.h";
  const std::string identity =
      join(words, " ") + readFile(prelude) + readFile(ownFolder() / "thread.h") + text;
  const std::string library = cacheFolder() / fmt::format("{:016x}.so", std::hash<std::string>{}(identity));
  if (fs::exists(library)) return library;

  const TemporaryFolder folder;
  writeFile(folder.file("kernels.cpp"), text);
  words.insert(words.end(),
               {"-include", prelude, folder.file("kernels.cpp"), "-o", folder.file("kernels.so")});
  execute(words);
  writeFile(library, readFile(folder.file("kernels.so")));
  return library;
}

}  // namespace

HostImage compileForHost(const void* image) {
  const Payload payload = payloadAround(image);
  const std::span<const format::Image> images = payload.view(payload.header->images);
  const auto given = std::ranges::find(images, image, [&](const format::Image& each) -> const void* {
    return payload.view(each.bytes).data();
  });
  if (given == images.end() || given->format == format::ImageFormat::CudaSource)
    fail("the image is no cubin and no PTX");

  // The others will be asked for next, and compile sooner together.
  std::string path;
  parallelFor(std::ssize(images), [&](int64_t i) {
    if (images[i].format != format::ImageFormat::CudaSource) return;
    const std::string library = compileSource(payload, images[i]);
    if (std::ranges::equal(payload.view(images[i].kernels), payload.view(given->kernels))) path = library;
  });
  void* library = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_NOW);
  if (library == nullptr)
    fail("cannot load the kernels: {}", path.empty() ? "the module holds no source" : dlerror());

  HostImage result{given->format == format::ImageFormat::Cubin, given->architecture};
  for (const int32_t index : payload.view(given->kernels)) {
    const format::Kernel& kernel = payload.view(payload.header->kernels)[index];
    const std::string name = payload.text(kernel.name);
    if (payload.text(given->bytes).find(name) == std::string::npos) continue;
    const auto* entry = static_cast<const Entry*>(dlsym(library, ("entry_" + name).c_str()));
    result.kernels[name] = {name, *entry, static_cast<unsigned>(kernel.threadsPerBlock)};
  }
  return result;
}

}  // namespace kiln::sim
