// All that the runtime takes from the operating system. Each system has one file, system_NAME.cpp, that
// defines it. Paths are UTF-8.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "lib/runtime/path_text.h"

#pragma GCC visibility push(default)
extern "C" {
void* calloc(size_t count, size_t size);
void free(void* block);
void* memcpy(void* to, const void* from, size_t bytes);
void* memset(void* to, int value, size_t bytes);
int memcmp(const void* a, const void* b, size_t bytes);
int strcmp(const char* a, const char* b);
}
#pragma GCC visibility pop

inline void* operator new(size_t, void* place) noexcept { return place; }

namespace kiln::runtime {

template <typename T>
T min(T a, T b) {
  return a < b ? a : b;
}
template <typename T>
T max(T a, T b) {
  return a > b ? a : b;
}
inline int64_t roundUp(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

template <typename T>
struct Span {
  T* items = nullptr;
  int64_t count = 0;

  T* begin() const { return items; }
  T* end() const { return items + count; }
  T& operator[](int64_t i) const { return items[i]; }
};

/// Zero-filled plain data on the heap.
template <typename T>
struct Array : Span<T> {
  Array() = default;
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array() { free(this->items); }

  /// Forgets what it held.
  [[nodiscard]] bool allocate(int64_t count) {
    free(this->items);
    this->items = static_cast<T*>(calloc(count + 1, sizeof(T)));
    this->count = this->items != nullptr ? count : 0;
    return this->items != nullptr;
  }

  void swap(Array& other) {
    const Span<T> mine = *this;
    static_cast<Span<T>&>(*this) = other;
    static_cast<Span<T>&>(other) = mine;
  }
};

template <typename T, typename... Args>
T* create(Args&&... args) {
  void* place = calloc(1, sizeof(T));
  return place != nullptr ? new (place) T(static_cast<Args&&>(args)...) : nullptr;
}

template <typename T>
void destroy(T* object) {
  if (object != nullptr) object->~T();
  free(object);
}

/// Page-aligned zeros, in huge pages where that pays; null if there is no room.
void* mapMemory(int64_t bytes);
void unmapMemory(void* memory, int64_t bytes);
void preferHugePages(const void* memory, int64_t bytes);

int64_t nanoseconds();
/// Good to a few milliseconds, and much cheaper to read.
int64_t coarseNanoseconds();
int processId();
/// Neither two contexts nor a forked child repeat each other's.
uint64_t randomBits();

#ifdef __x86_64__
/// Asks the system to save AMX's tiles for this process.
bool mayUseTiles();
#else
/// One of the words of `ArmFeature`.
uint64_t armCapabilities(int word);
#endif

/// The hardware threads that this process may keep busy.
int usableThreads();
/// The same, counting the threads of one core once: a second one gains nothing on kernels that fill the
/// multipliers, and halves their caches.
int usableCores();

/// May return early.
void sleepWhileEqual(uint32_t* word, uint32_t value);
void wakeSleepers(uint32_t* word);
/// `rank` is its place in a team whose first thread is the caller. It takes none of the process's signals.
bool startThread(uintptr_t& thread, int rank, void* (*body)(void*), void* argument);
void joinThread(uintptr_t thread);

/// A whole file, to read. Its items are null if that fails.
Span<const char> mapFile(const char* path);
/// Makes the mapping at `to`, which other threads may be reading, show what `from` does, and unmaps `from`.
[[nodiscard]] bool moveMapping(Span<const char> from, const char* to);
void unmapFile(Span<const char> file);

/// Reads the start of a file. Returns the number of bytes read, or -1.
int64_t readFile(const char* path, void* to, int64_t capacity);
/// Not atomic: a reader must be able to tell a part from the whole.
void writeFile(const char* path, const void* from, int64_t bytes);

/// The path that this module was loaded by; empty if that is not known.
void readModulePath(PathText& path);
/// The path of the file that `path` leads to, through any links.
[[nodiscard]] bool resolveLinks(const char* path, PathText& resolved);
bool isPathSeparator(char character);

/// It stays loaded, since drivers do not survive unloading.
struct DriverLibrary {
  void* handle = nullptr;
  const char* problem = nullptr;  ///< If it is missing, what to tell the user.
};
DriverLibrary openCudaDriver();
DriverLibrary openOpenClDriver();
void* findSymbol(DriverLibrary library, const char* name);

template <typename Function>
bool findFunction(DriverLibrary library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(findSymbol(library, name));
  return function != nullptr;
}

}  // namespace kiln::runtime
