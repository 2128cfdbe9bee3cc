// What Android's loader asks of a library. No test here runs one.
#include <elf.h>
#include <gmock/gmock.h>

#include <span>

#include "lib/support/error.h"
#include "lib/support/file.h"
#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

using namespace ops;

class ElfFile {
 public:
  explicit ElfFile(const std::string& path) : bytes_(readFile(path)) {}

  const Elf64_Ehdr& header() const { return table<Elf64_Ehdr>(0, 1)[0]; }
  std::span<const Elf64_Phdr> segments() const {
    return table<Elf64_Phdr>(header().e_phoff, header().e_phnum);
  }

  std::vector<std::string> neededLibraries() const {
    const auto sections = table<Elf64_Shdr>(header().e_shoff, header().e_shnum);
    const Elf64_Shdr& dynamic = *std::ranges::find(sections, uint32_t{SHT_DYNAMIC}, &Elf64_Shdr::sh_type);
    std::vector<std::string> names;
    for (const Elf64_Dyn& entry : table<Elf64_Dyn>(dynamic.sh_offset, dynamic.sh_size / sizeof(Elf64_Dyn))) {
      if (entry.d_tag == DT_NEEDED)
        names.emplace_back(&bytes_[sections[dynamic.sh_link].sh_offset + entry.d_un.d_val]);
    }
    return names;
  }

 private:
  template <typename T>
  std::span<const T> table(size_t offset, size_t count) const {
    return {reinterpret_cast<const T*>(bytes_.data() + offset), count};
  }

  std::string bytes_;
};

TEST(Android, ModulesNeedBionicAndSuitLargePages) {
  constexpr uint64_t kPage = 16 << 10;
  Case c;
  c.output(convolve(c.input({1, 4, 5, 5}), c.weight({8, 4, 3, 3})));
  const ElfFile elf(CompiledCase(c, {.target = "adreno", .arch = "aarch64-android"}).path);
  EXPECT_EQ(elf.header().e_machine, EM_AARCH64);
  EXPECT_THAT(elf.neededLibraries(), testing::UnorderedElementsAre("libc.so", "libdl.so"));
  for (const Elf64_Phdr& segment : elf.segments()) {
    if (segment.p_type == PT_GNU_RELRO) EXPECT_EQ((segment.p_vaddr + segment.p_memsz) % kPage, 0);
    if (segment.p_type != PT_LOAD) continue;
    EXPECT_GE(segment.p_align, kPage);
    EXPECT_EQ(segment.p_offset % kPage, segment.p_vaddr % kPage);
  }
  EXPECT_THAT(ElfFile(CompiledCase(c, {.target = "adreno", .arch = "aarch64"}).path).neededLibraries(),
              testing::ElementsAre("libc.so.6"));
  EXPECT_THROW(makeTarget("adreno", "x86-64-android"), UserError);
}

}  // namespace
}  // namespace kiln::test
