// system.h for Windows 10 and later. It calls only kernel32.dll, which every program links already.
#include "lib/runtime/checksum.h"
#include "lib/runtime/kernel32.h"
#include "lib/runtime/processor_groups.h"
#include "lib/runtime/system.h"

namespace kiln::runtime {

using namespace kernel32;
#define KILN_IMPORT(Result, name, ...) extern "C" __declspec(dllimport) Result name(__VA_ARGS__);
KILN_KERNEL32_FUNCTIONS(KILN_IMPORT)
#undef KILN_IMPORT

namespace {

constexpr int kLongestPath = PathText::kCapacity;
constexpr size_t kStackBytes = 8 << 20;  // As on Linux, whatever the program asks for its own threads.

/// Where threads sleep on any word whose address leads here. WaitOnAddress would take another library.
struct Dormitory {
  void *lock, *condition;
};

Dormitory& dormitoryOf(const uint32_t* word) {
  static Dormitory dormitories[251];  // A prime, since the workers' words are evenly spaced.
  return dormitories[reinterpret_cast<uintptr_t>(word) % (sizeof(dormitories) / sizeof(Dormitory))];
}

ProcessorGroups readProcessorGroups() {
  GroupMask own{};
  uint64_t processMask = 0, systemMask = 0;
  GetThreadGroupAffinity(GetCurrentThread(), &own);
  GetProcessAffinityMask(GetCurrentProcess(), &processMask, &systemMask);
  ProcessorGroups groups(own.group, processMask, systemMask);
  Dword bytes = 0;
  Array<char> records;
  GetLogicalProcessorInformationEx(kRelationCore, nullptr, &bytes);
  if (!records.allocate(bytes) || GetLogicalProcessorInformationEx(kRelationCore, records.items, &bytes) == 0)
    return groups;
  for (Dword offset = 0; offset < bytes;) {
    const auto& core = *reinterpret_cast<const CoreRecord*>(&records[offset]);
    groups.addCore(core.mask.group, core.mask.processors);
    offset += core.bytes;
  }
  return groups;
}

/// Only an absolute path with a prefix may pass 260 characters. Returns its start in `buffer`, or "".
const wchar_t* widen(const char* path, wchar_t (&buffer)[kLongestPath]) {
  constexpr int kRoomForPrefix = 8;
  wchar_t given[kLongestPath], *const full = buffer + kRoomForPrefix;
  if (MultiByteToWideChar(kUtf8, 0, path, -1, given, kLongestPath) == 0) return L"";
  const Dword length = GetFullPathNameW(given, kLongestPath - kRoomForPrefix, full, nullptr);
  if (length == 0 || length >= kLongestPath - kRoomForPrefix) return L"";
  if (length < kShortPathLimit || full[2] == '?') return full;
  const bool isShare = full[0] == '\\';  // Its prefix takes the place of the first backslash.
  wchar_t* const start = full - (isShare ? 6 : 4);
  memcpy(start, LR"(\\?\UNC)", (isShare ? 7 : 4) * sizeof(wchar_t));
  return start;
}

/// `length` is what a function returned that filled `wide`.
bool narrow(const wchar_t (&wide)[kLongestPath], Dword length, PathText& path) {
  path = {};
  return length > 0 && length < kLongestPath &&
         WideCharToMultiByte(kUtf8, 0, wide, static_cast<int>(length), path.text, kLongestPath - 1, nullptr,
                             nullptr) != 0;
}

struct OpenFile {
  explicit OpenFile(const char* path, Dword access = kGenericRead, Dword creation = kOpenExisting) {
    wchar_t buffer[kLongestPath];
    handle = CreateFileW(widen(path, buffer), access, kShareAll, nullptr, creation, 0, nullptr);
  }
  OpenFile(const OpenFile&) = delete;
  ~OpenFile() {
    if (isOpen()) CloseHandle(handle);
  }
  bool isOpen() const { return reinterpret_cast<intptr_t>(handle) != -1; }

  Handle handle;
};

/// By its whole path, or a library of that name that the process has from another folder would serve.
DriverLibrary openSystemLibrary(const wchar_t* name, const char* problem) {
  wchar_t path[2 * kShortPathLimit] = {};
  unsigned length = GetSystemDirectoryW(path, kShortPathLimit);
  if (length == 0 || length >= kShortPathLimit) return {.problem = problem};
  for (path[length++] = '\\'; *name != 0; ++name) path[length++] = *name;
  const Handle library = LoadLibraryExW(path, nullptr, kSearchSystem32);
  return {library, library == nullptr ? problem : nullptr};
}

}  // namespace

extern "C" void* calloc(size_t count, size_t size) {
  size_t bytes = 0;
  return __builtin_mul_overflow(count, size, &bytes) ? nullptr
                                                     : HeapAlloc(GetProcessHeap(), kZeroMemory, bytes);
}

extern "C" void free(void* block) {
  if (block != nullptr) HeapFree(GetProcessHeap(), 0, block);
}

void* mapMemory(int64_t bytes) { return VirtualAlloc(nullptr, bytes, kCommitAndReserve, kPageReadWrite); }

void unmapMemory(void* memory, int64_t /*bytes*/) {
  if (memory != nullptr) VirtualFree(memory, 0, kRelease);
}

// Large pages take a privilege that ordinary users lack.
void preferHugePages(const void* /*memory*/, int64_t /*bytes*/) {}

int64_t nanoseconds() {
  int64_t ticks = 0, perSecond = 1;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&perSecond);
  return ticks / perSecond * 1'000'000'000 + ticks % perSecond * 1'000'000'000 / perSecond;
}

int64_t coarseNanoseconds() { return static_cast<int64_t>(GetTickCount64()) * 1'000'000; }

int processId() { return static_cast<int>(GetCurrentProcessId()); }

uint64_t randomBits() {
  static uint64_t draws;
  uint64_t facts[] = {0, __builtin_ia32_rdtsc(), GetCurrentProcessId(), reinterpret_cast<uintptr_t>(&draws),
                      __atomic_add_fetch(&draws, 1, __ATOMIC_RELAXED)};
  GetSystemTimePreciseAsFileTime(&facts[0]);
  return format::Checksum().add(reinterpret_cast<const char*>(facts), sizeof(facts)).value();
}

// A Windows that lists the tiles in XCR0 lets every thread use them.
bool mayUseTiles() { return true; }

int usableThreads() { return readProcessorGroups().threads(); }
int usableCores() { return readProcessorGroups().cores(); }

void sleepWhileEqual(uint32_t* word, uint32_t value) {
  Dormitory& dormitory = dormitoryOf(word);
  AcquireSRWLockExclusive(&dormitory.lock);
  if (__atomic_load_n(word, __ATOMIC_SEQ_CST) == value)
    SleepConditionVariableSRW(&dormitory.condition, &dormitory.lock, kForever, 0);
  ReleaseSRWLockExclusive(&dormitory.lock);
}

void wakeSleepers(uint32_t* word) {
  Dormitory& dormitory = dormitoryOf(word);
  // A thread that saw the old value holds the lock until it is asleep.
  AcquireSRWLockExclusive(&dormitory.lock);
  ReleaseSRWLockExclusive(&dormitory.lock);
  WakeAllConditionVariable(&dormitory.condition);
}

bool startThread(uintptr_t& thread, int rank, void* (*body)(void*), void* argument) {
  const Handle handle = CreateThread(nullptr, kStackBytes, body, argument, kStackIsReserved, nullptr);
  if (handle == nullptr) return false;
  thread = reinterpret_cast<uintptr_t>(handle);
  const ProcessorGroups groups = readProcessorGroups();
  if (const int group = groups.groupOfThread(rank); group != groups.home()) {
    const GroupMask mask{groups.processorsOf(group), static_cast<uint16_t>(group)};
    SetThreadGroupAffinity(handle, &mask, nullptr);
  }
  return true;
}

void joinThread(uintptr_t thread) {
  WaitForSingleObject(reinterpret_cast<Handle>(thread), kForever);
  CloseHandle(reinterpret_cast<Handle>(thread));
}

Span<const char> mapFile(const char* path) {
  const OpenFile file(path);
  int64_t bytes = 0;
  if (!file.isOpen() || GetFileSizeEx(file.handle, &bytes) == 0) return {};
  const Handle mapping = CreateFileMappingW(file.handle, nullptr, kPageReadOnly, 0, 0, nullptr);
  if (mapping == nullptr) return {};
  const auto* start = static_cast<const char*>(MapViewOfFile(mapping, kMapRead, 0, 0, 0));
  CloseHandle(mapping);
  return {start, start != nullptr ? bytes : 0};
}

// Windows cannot replace a view in one step, so this succeeds only where there is nothing to change.
bool moveMapping(Span<const char> from, const char* to) {
  if (memcmp(from.items, to, from.count) != 0) return false;
  unmapFile(from);
  return true;
}

void unmapFile(Span<const char> file) {
  if (file.items != nullptr) UnmapViewOfFile(file.items);
}

int64_t readFile(const char* path, void* to, int64_t capacity) {
  const OpenFile file(path);
  Dword bytes = 0;
  if (!file.isOpen() || ReadFile(file.handle, to, static_cast<Dword>(capacity), &bytes, nullptr) == 0)
    return -1;
  return bytes;
}

void writeFile(const char* path, const void* from, int64_t bytes) {
  const OpenFile file(path, kGenericWrite, kCreateAlways);
  Dword written = 0;
  if (file.isOpen()) WriteFile(file.handle, from, static_cast<Dword>(bytes), &written, nullptr);
}

void readModulePath(PathText& path) {
  Handle module = nullptr;
  wchar_t wide[kLongestPath];
  GetModuleHandleExW(kModuleFromAddress | kKeepReferenceCount, reinterpret_cast<void*>(readModulePath),
                     &module);
  narrow(wide, GetModuleFileNameW(module, wide, kLongestPath), path);
}

bool resolveLinks(const char* path, PathText& resolved) {
  const OpenFile file(path);
  wchar_t wide[kLongestPath];
  return file.isOpen() &&
         narrow(wide, GetFinalPathNameByHandleW(file.handle, wide, kLongestPath, 0), resolved);
}

bool isPathSeparator(char character) { return character == '\\' || character == '/'; }

DriverLibrary openCudaDriver() {
  return openSystemLibrary(L"nvcuda.dll",
                           "cannot load nvcuda.dll from Windows's system folder; install NVIDIA's driver, or "
                           "compile for --target cpu");
}

DriverLibrary openOpenClDriver() {
  return openSystemLibrary(
      L"OpenCL.dll",
      "cannot load OpenCL.dll from Windows's system folder; install your GPU's driver, or "
      "compile for --target cpu");
}

void* findSymbol(DriverLibrary library, const char* name) { return GetProcAddress(library.handle, name); }

}  // namespace kiln::runtime
