// All that the runtime takes from the C library and from Linux, declared without their headers.
#pragma once

#include <stddef.h>
#include <stdint.h>

/// The C library's Dl_info.
struct LibraryInfo {
  const char* path;
  void* base;
  const char* symbol;
  void* address;
};

// lib/link/linker.cpp lists these again, for its stub of the C library.
#pragma GCC visibility push(default)
extern "C" {
void* calloc(size_t count, size_t size);
void free(void* block);
void* memcpy(void* to, const void* from, size_t bytes);
void* memset(void* to, int value, size_t bytes);
int memcmp(const void* a, const void* b, size_t bytes);
int strcmp(const char* a, const char* b);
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
/// From the kernel, so that neither two contexts nor a forked child repeat each other.
uint64_t randomBits();
/// A bit for each processor that this thread may run on.
void readAffinity(uint64_t* mask, int64_t bytes);

void futexWait(uint32_t* word, uint32_t whileValue);
void futexWakeAll(uint32_t* word);
/// The new thread blocks every signal, which leaves them to the host's own threads.
bool startThread(uintptr_t& thread, void* (*body)(void*), void* argument);

/// A whole file, to read. Its items are null if that fails.
Span<const char> mapFile(const char* path);
/// Puts a mapping in the place of another of its size, at once.
[[nodiscard]] bool moveMapping(Span<const char> from, const char* to);
void unmapFile(Span<const char> file);

/// Reads the start of a file. Returns the number of bytes read, or -1.
int64_t readFile(const char* path, void* to, int64_t capacity);
/// Not atomic: a reader must be able to tell a part from the whole.
void writeFile(const char* path, const void* from, int64_t bytes);

/// Null if there is no such library. It stays loaded, since drivers do not survive unloading.
inline void* openLibrary(const char* name) {
  constexpr int kBindNow = 2;
  return dlopen(name, kBindNow);
}

template <typename Function>
bool findFunction(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

}  // namespace kiln::runtime
