#include "lib/module/zip.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <cstring>

#include "lib/support/error.h"

namespace kiln {
namespace {

constexpr std::string_view kMemberMark = "PK\3\4", kEntryMark = "PK\1\2", kEndMark = "PK\5\6";
constexpr std::string_view kEnd64Mark = "PK\6\6", kLocator64Mark = "PK\6\7";
constexpr uint16_t kStored = 0, kDeflated = 8, kZip64Field = 1, kZip64Version = 45;
constexpr uint32_t kInZip64Field = 0xffffffff;

[[noreturn]] void refuseArchive() {
  fail("the archive is cut short or damaged; save it again with numpy.savez");
}

std::string_view slice(std::string_view bytes, uint64_t offset, uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) refuseArchive();
  return bytes.substr(offset, size);
}

uint64_t number(std::string_view bytes, uint64_t offset, int width) {
  uint64_t value = 0;
  std::memcpy(&value, slice(bytes, offset, width).data(), width);
  return value;
}

template <typename... Numbers>
std::string packed(Numbers... numbers) {
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&numbers), sizeof(numbers)), ...);
  return bytes;
}

uint32_t checksum(std::string_view bytes, uint32_t start = 0) {
  return bytes.empty() ? start : crc32_z(start, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

std::string inflated(std::string_view from, uint64_t size) {
  constexpr uint64_t kBestRatio = 1032, kStep = 1 << 30;
  if (size / kBestRatio > from.size()) refuseArchive();
  std::string to(size, '\0');
  z_stream stream{.next_in = reinterpret_cast<const Bytef*>(from.data()),
                  .next_out = reinterpret_cast<Bytef*>(to.data())};
  int status = inflateInit2(&stream, -MAX_WBITS);
  while (status == Z_OK) {
    stream.avail_in = std::min(from.size() - stream.total_in, kStep);
    stream.avail_out = std::min(size - stream.total_out, kStep);
    status = inflate(&stream, Z_NO_FLUSH);
  }
  inflateEnd(&stream);
  if (status != Z_STREAM_END) refuseArchive();
  return to;
}

struct Entry {
  std::string_view name;
  uint64_t method, checksum, size, storedSize, offset;
};

void readZip64Field(std::string_view extra, Entry& entry) {
  uint64_t at = 0;
  while (at < extra.size() && number(extra, at, 2) != kZip64Field) at += 4 + number(extra, at + 2, 2);
  at += 4;
  for (uint64_t* value : {&entry.size, &entry.storedSize, &entry.offset}) {
    if (*value != kInZip64Field) continue;
    *value = number(extra, at, 8);
    at += 8;
  }
}

/// Reads the directory's entry at `at`, and moves past it.
Entry takeEntry(std::string_view archive, uint64_t& at) {
  const std::string_view fixed = slice(archive, at, 46);
  const uint64_t nameSize = number(fixed, 28, 2), extraSize = number(fixed, 30, 2);
  Entry entry{slice(archive, at + fixed.size(), nameSize),
              number(fixed, 10, 2),
              number(fixed, 16, 4),
              number(fixed, 24, 4),
              number(fixed, 20, 4),
              number(fixed, 42, 4)};
  readZip64Field(slice(archive, at + fixed.size() + nameSize, extraSize), entry);
  at += fixed.size() + nameSize + extraSize + number(fixed, 32, 2);
  return entry;
}

std::string extract(std::string_view archive, const Entry& entry) {
  const std::string_view fixed = slice(archive, entry.offset, 30);
  const uint64_t start = entry.offset + fixed.size() + number(fixed, 26, 2) + number(fixed, 28, 2);
  const std::string_view stored = slice(archive, start, entry.storedSize);
  if (entry.method != kStored && entry.method != kDeflated) refuseArchive();
  std::string bytes = entry.method == kStored ? std::string(stored) : inflated(stored, entry.size);
  if (checksum(bytes) != entry.checksum) refuseArchive();
  return bytes;
}

uint64_t findDirectory(std::string_view archive) {
  constexpr size_t kLocatorSize = 20;
  const size_t end = archive.rfind(kEndMark);
  if (end < kLocatorSize || slice(archive, end - kLocatorSize, 4) != kLocator64Mark)
    return number(archive, end + 16, 4);
  return number(slice(archive, number(archive, end - kLocatorSize + 8, 8), 56), 48, 8);
}

}  // namespace

std::vector<ZipMember> parseZip(std::string_view archive) {
  std::vector<ZipMember> members;
  for (uint64_t at = findDirectory(archive); slice(archive, at, 4) == kEntryMark;) {
    const Entry entry = takeEntry(archive, at);
    members.push_back({std::string(entry.name), extract(archive, entry)});
  }
  return members;
}

// Sizes and offsets always go in the 64-bit fields, as NumPy's own do.
void ZipWriter::add(std::string_view name, std::string_view head, std::string_view body) {
  constexpr uint16_t kNameIsUtf8 = 1 << 11, kFirstOfJanuary1980 = 0x21, kZero = 0;
  if (name.size() > UINT16_MAX) fail("a name of {} bytes is too long for an .npz file", name.size());
  const uint64_t size = head.size() + body.size();
  const std::string common =
      packed(kZip64Version, kNameIsUtf8, kStored, kZero, kFirstOfJanuary1980, checksum(body, checksum(head)),
             kInZip64Field, kInZip64Field, static_cast<uint16_t>(name.size()));
  const std::string local = fmt::format("{}{}{}{}{}", kMemberMark, common, packed(uint16_t{20}), name,
                                        packed(kZip64Field, uint16_t{16}, size, size));
  directory_ += fmt::format("{}{}{}{}{}{}", kEntryMark, packed(kZip64Version), common,
                            packed(uint16_t{28}, kZero, kZero, kZero, uint32_t{0}, kInZip64Field), name,
                            packed(kZip64Field, uint16_t{24}, size, size, written_));
  for (const std::string_view part : {std::string_view(local), head, body}) file_.write(part);
  written_ += local.size() + size;
  ++members_;
}

void ZipWriter::commit() {
  const uint64_t size = directory_.size();
  file_.write(directory_);
  file_.write(std::string(kEnd64Mark) + packed(uint64_t{44}, kZip64Version, kZip64Version, uint64_t{0},
                                               members_, members_, size, written_));
  file_.write(std::string(kLocator64Mark) + packed(uint32_t{0}, written_ + size, uint32_t{1}));
  file_.write(std::string(kEndMark) + packed(uint32_t{0}, uint16_t{UINT16_MAX}, uint16_t{UINT16_MAX},
                                             kInZip64Field, kInZip64Field, uint16_t{0}));
  file_.commit();
}

}  // namespace kiln
