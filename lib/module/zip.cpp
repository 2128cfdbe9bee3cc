#include "lib/module/zip.h"

#include <zip.h>

#include "lib/support/error.h"
#include "lib/support/output_file.h"

namespace kiln {
namespace {

constexpr size_t kChunkBytes = 1 << 16;

using Archive = std::unique_ptr<zip_t, void (*)(zip_t*)>;
using Source = std::unique_ptr<zip_source_t, void (*)(zip_source_t*)>;

[[noreturn]] void refuseArchive() {
  fail("the archive is cut short or damaged; save it again with numpy.savez");
}

Source sourceOver(std::string_view bytes) {
  Source source(zip_source_buffer_create(bytes.data(), bytes.size(), 0, nullptr), zip_source_free);
  if (source == nullptr) throw std::bad_alloc();
  return source;
}

/// Null if the source holds no archive.
Archive openArchive(const Source& source, int flags) {
  Archive archive(zip_open_from_source(source.get(), flags, nullptr), zip_discard);
  if (archive != nullptr) zip_source_keep(source.get());  // Both own it now.
  return archive;
}

bool store(zip_t* archive, const ZipMember& member) {
  constexpr uint16_t kFirstOfJanuary1980 = 0x21;
  std::vector<zip_buffer_fragment_t> fragments;
  for (const std::string_view piece : member.pieces)
    fragments.push_back({reinterpret_cast<zip_uint8_t*>(const_cast<char*>(piece.data())), piece.size()});
  zip_source_t* contents = zip_source_buffer_fragment(archive, fragments.data(), fragments.size(), 0);
  const int64_t index = zip_file_add(archive, member.name.c_str(), contents, ZIP_FL_OVERWRITE);
  if (index < 0) zip_source_free(contents);
  return index >= 0 && zip_set_file_compression(archive, index, ZIP_CM_STORE, 0) == 0 &&
         zip_file_set_dostime(archive, index, 0, kFirstOfJanuary1980, 0) == 0;
}

}  // namespace

ZipReader::ZipReader(std::string_view bytes) : archive_(openArchive(sourceOver(bytes), ZIP_RDONLY)) {
  if (archive_ == nullptr || bytes.empty()) refuseArchive();
}

std::vector<std::string> ZipReader::names() const {
  std::vector<std::string> names;
  for (int64_t i = 0; i < zip_get_num_entries(archive_.get(), 0); ++i) {
    const char* name = zip_get_name(archive_.get(), i, ZIP_FL_ENC_RAW);
    names.emplace_back(name != nullptr ? name : "");
  }
  return names;
}

// A chunk at a time, since the size that a damaged archive states may be anything.
std::string ZipReader::read(size_t member) const {
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(zip_fopen_index(archive_.get(), member, 0),
                                                               zip_fclose);
  if (file == nullptr) fail("{}; save it again with numpy.savez", zip_strerror(archive_.get()));
  std::string bytes, chunk(kChunkBytes, '\0');
  while (const int64_t count = zip_fread(file.get(), chunk.data(), chunk.size())) {
    if (count < 0) refuseArchive();
    bytes.append(chunk, 0, count);
  }
  return bytes;
}

// libzip can write a file itself, but not to a pipe, and not by Kiln's rules for what may be replaced.
void writeZip(const std::string& path, const std::vector<ZipMember>& members) {
  AtomicFile file(path);
  const Source memory = sourceOver({});
  Archive archive = openArchive(memory, ZIP_TRUNCATE);
  KILN_CHECK(archive != nullptr);
  const auto check = [&](bool succeeded) {
    if (!succeeded) fail("cannot write '{}': {}", path, zip_strerror(archive.get()));
  };
  for (const ZipMember& member : members) {
    if (member.name.size() > UINT16_MAX || member.name.find('\0') != std::string::npos)
      fail("cannot write '{}': a name in an archive must be below 64 KB, and hold no zero byte", path);
    check(store(archive.get(), member));
  }
  check(zip_close(archive.get()) == 0);
  std::ignore = archive.release();  // Closing has freed it.

  KILN_CHECK(zip_source_open(memory.get()) == 0);
  std::string chunk(kChunkBytes, '\0');
  while (const int64_t count = zip_source_read(memory.get(), chunk.data(), chunk.size())) {
    KILN_CHECK(count > 0);
    file.write(std::string_view(chunk).substr(0, count));
  }
  file.commit();
}

}  // namespace kiln
