// system.h for Linux and Android, without the C library's headers.
#include "lib/runtime/cores.h"
#include "lib/runtime/system.h"

/// The C library's Dl_info.
struct LibraryInfo {
  const char* path;
  void* base;
  const char* symbol;
  void* address;
};

// lib/link/elf_linker.cpp lists these again, for its stub of the C library.
#pragma GCC visibility push(default)
extern "C" {
long syscall(long number, ...);
unsigned long getauxval(unsigned long type);
int clock_gettime(int clock, int64_t (*time)[2]);
int pthread_create(uintptr_t* thread, const void* attributes, void* (*body)(void*), void* argument);
int pthread_join(uintptr_t thread, void** result);
char* realpath(const char* path, char* resolved);
int dladdr(const void* address, LibraryInfo* info);
void* dlopen(const char* name, int flags);
void* dlsym(void* library, const char* name);
}
#pragma GCC visibility pop

namespace kiln::runtime {
namespace {

#ifdef __x86_64__
enum : long { kRead = 0, kWrite = 1, kClose = 3, kMmap = 9, kMunmap = 11, kSigprocmask = 14, kMadvise = 28 };
enum : long { kSeek = 8, kMremap = 25, kGetpid = 39, kFutex = 202, kGetAffinity = 204, kOpenat = 257 };
constexpr long kGetRandom = 318;
#else
enum : long {
  kRead = 63,
  kWrite = 64,
  kClose = 57,
  kMmap = 222,
  kMunmap = 215,
  kSigprocmask = 135,
  kMadvise = 233
};
enum : long { kSeek = 62, kMremap = 216, kGetpid = 172, kFutex = 98, kGetAffinity = 123, kOpenat = 56 };
constexpr long kGetRandom = 278;
#endif

constexpr long kCurrentFolder = -100;
constexpr long kCloseOnExec = 02000000;
constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kLargestPage = 64 << 10;

[[maybe_unused]] constexpr int kBindNow = 2;
constexpr int kMonotonicClock = 1, kCoarseMonotonicClock = 6;

int64_t readClock(int clock) {
  int64_t time[2];
  clock_gettime(clock, &time);
  return time[0] * 1'000'000'000 + time[1];
}

bool suitsHugePages(int64_t bytes) { return bytes >= kHugePage / 2; }
int64_t mappedSize(int64_t bytes) { return roundUp(bytes, suitsHugePages(bytes) ? kHugePage : kLargestPage); }

/// A bit for each processor that this thread may run on.
struct Affinity {
  Affinity() { syscall(kGetAffinity, 0L, sizeof(mask), mask); }
  uint64_t mask[kMaskWords] = {};
};

}  // namespace

void* mapMemory(int64_t bytes) {
  constexpr long kReadWrite = 3, kPrivateAnonymous = 0x22;
  const int64_t size = mappedSize(bytes);
  const int64_t slack = suitsHugePages(bytes) ? kHugePage : 0;
  const long first = syscall(kMmap, 0L, size + slack, kReadWrite, kPrivateAnonymous, -1L, 0L);
  if (first == -1) return nullptr;
  if (slack == 0) return reinterpret_cast<void*>(first);
  const long start = roundUp(first, kHugePage);
  if (start > first) syscall(kMunmap, first, start - first);
  syscall(kMunmap, start + size, first + slack - start);
  preferHugePages(reinterpret_cast<void*>(start), size);
  return reinterpret_cast<void*>(start);
}

void unmapMemory(void* memory, int64_t bytes) {
  if (memory != nullptr) syscall(kMunmap, memory, mappedSize(bytes));
}

void preferHugePages(const void* memory, int64_t bytes) {
  constexpr long kAdviseHugePages = 14;
  // The advice takes whole pages, and only whole huge ones can gain from it.
  const auto first = reinterpret_cast<int64_t>(memory);
  const int64_t start = roundUp(first, kHugePage), end = (first + bytes) / kHugePage * kHugePage;
  if (end > start) syscall(kMadvise, start, end - start, kAdviseHugePages);
}

int64_t nanoseconds() { return readClock(kMonotonicClock); }
int64_t coarseNanoseconds() { return readClock(kCoarseMonotonicClock); }

int processId() { return static_cast<int>(syscall(kGetpid)); }

uint64_t randomBits() {
  constexpr long kDoNotWait = 1;
  uint64_t bits = 0;
  if (syscall(kGetRandom, &bits, sizeof(bits), kDoNotWait) == sizeof(bits)) return bits;
  // A sandbox may forbid that call.
  return static_cast<uint64_t>(nanoseconds()) ^ (static_cast<uint64_t>(processId()) << 32);
}

#ifdef __x86_64__
// See Documentation/arch/x86/xstate.rst.
bool mayUseTiles() {
  constexpr long kArchPrctl = 158, kRequestPermission = 0x1023, kTileData = 18;
  return syscall(kArchPrctl, kRequestPermission, kTileData) == 0;
}
#else
uint64_t armCapabilities(int word) { return getauxval(word); }
#endif

int usableThreads() {
  int64_t threads = 0;
  for (const uint64_t word : Affinity().mask) threads += __builtin_popcountll(word);
  return withinQuota(threads);
}

int usableCores() { return withinQuota(coresAmong(Affinity().mask, kMaskWords, "")); }

void sleepWhileEqual(uint32_t* word, uint32_t value) {
  constexpr long kWaitPrivate = 128;
  syscall(kFutex, word, kWaitPrivate, static_cast<long>(value), 0L);
}

void wakeSleepers(uint32_t* word) {
  constexpr long kWakePrivate = 129;
  syscall(kFutex, word, kWakePrivate, long{INT32_MAX});
}

bool startThread(uintptr_t& thread, int /*rank*/, void* (*body)(void*), void* argument) {
  constexpr long kSetMask = 2;
  const uint64_t all = ~uint64_t{0};
  uint64_t previous = 0;
  syscall(kSigprocmask, kSetMask, &all, &previous, sizeof(all));
  const bool started = pthread_create(&thread, nullptr, body, argument) == 0;
  syscall(kSigprocmask, kSetMask, &previous, 0L, sizeof(all));
  return started;
}

void joinThread(uintptr_t thread) { pthread_join(thread, nullptr); }

Span<const char> mapFile(const char* path) {
  constexpr long kFromEnd = 2, kReadOnly = 1, kPrivate = 2;
  const long file = syscall(kOpenat, kCurrentFolder, path, kCloseOnExec);
  if (file < 0) return {};
  const long bytes = syscall(kSeek, file, 0L, kFromEnd);
  const long start = syscall(kMmap, 0L, bytes, kReadOnly, kPrivate, file, 0L);
  syscall(kClose, file);
  if (start == -1) return {};
  return {reinterpret_cast<const char*>(start), bytes};
}

bool moveMapping(Span<const char> from, const char* to) {
  constexpr long kMayMoveToFixed = 3;
  return syscall(kMremap, from.items, from.count, from.count, kMayMoveToFixed, to) != -1;
}

void unmapFile(Span<const char> file) {
  if (file.items != nullptr) syscall(kMunmap, file.items, file.count);
}

int64_t readFile(const char* path, void* to, int64_t capacity) {
  const long file = syscall(kOpenat, kCurrentFolder, path, kCloseOnExec);
  if (file < 0) return -1;
  const int64_t bytes = syscall(kRead, file, to, capacity);
  syscall(kClose, file);
  return bytes;
}

void writeFile(const char* path, const void* from, int64_t bytes) {
  constexpr long kWriteOnly = 01, kCreate = 0100, kTruncate = 01000, kMode = 0644;
  const long file =
      syscall(kOpenat, kCurrentFolder, path, kWriteOnly | kCreate | kTruncate | kCloseOnExec, kMode);
  if (file < 0) return;
  syscall(kWrite, file, from, bytes);
  syscall(kClose, file);
}

void readModulePath(PathText& path) {
  LibraryInfo module{};
  const bool isKnown =
      dladdr(reinterpret_cast<void*>(readModulePath), &module) != 0 && module.path != nullptr;
  path = {};
  if (isKnown) path.append(module.path);
}

bool resolveLinks(const char* path, PathText& resolved) { return realpath(path, resolved.text) != nullptr; }

bool isPathSeparator(char character) { return character == '/'; }

// glibc makes the linker warn a static program that so much as names dlopen.
#ifndef KILN_NO_DRIVERS
DriverLibrary openCudaDriver() {
  if (void* library = dlopen("libcuda.so.1", kBindNow)) return {library};
  return {.problem = "cannot load libcuda.so.1; install NVIDIA's driver, or compile for --target cpu"};
}

DriverLibrary openOpenClDriver() {
  // An OpenCL that the process already has, such as Oclgrind's, goes before the ICD loader.
  const DriverLibrary wholeProcess;
  if (findSymbol(wholeProcess, "clGetPlatformIDs") != nullptr) return wholeProcess;
  // Android has no ICD loader, only a vendor's library, which may lie off the search path.
  const char* const names[] = {"libOpenCL.so.1", "libOpenCL.so", "/vendor/lib64/libOpenCL.so",
                               "/system/vendor/lib64/libOpenCL.so"};
  for (const char* name : names) {
    if (void* library = dlopen(name, kBindNow)) return {library};
  }
  return {.problem =
              "cannot load libOpenCL.so.1; install the OpenCL ICD loader and a driver, or on Android list "
              "libOpenCL.so under <uses-native-library> in the app's manifest"};
}

void* findSymbol(DriverLibrary library, const char* name) { return dlsym(library.handle, name); }
#endif

}  // namespace kiln::runtime
