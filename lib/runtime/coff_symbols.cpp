// What compiled code expects of a C run time, which a module for Windows does without. lib/link makes these
// local, so they never meet those of the program.
#include "lib/runtime/system.h"

extern "C" {

void* memcpy(void* to, const void* from, size_t bytes) {
  void* next = to;
  asm volatile("rep movsb" : "+D"(next), "+S"(from), "+c"(bytes) : : "memory");
  return to;
}

void* memmove(void* to, const void* from, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from) >= bytes)
    return memcpy(to, from, bytes);
  while (bytes-- > 0) static_cast<char*>(to)[bytes] = static_cast<const char*>(from)[bytes];
  return to;
}

void* memset(void* to, int value, size_t bytes) {
  void* next = to;
  asm volatile("rep stosb" : "+D"(next), "+c"(bytes) : "a"(value) : "memory");
  return to;
}

int memcmp(const void* a, const void* b, size_t bytes) {
  const auto *left = static_cast<const unsigned char*>(a), *right = static_cast<const unsigned char*>(b);
  for (size_t i = 0; i < bytes; ++i) {
    if (left[i] != right[i]) return left[i] - right[i];
  }
  return 0;
}

int strcmp(const char* a, const char* b) {
  while (*a != '\0' && *a == *b) ++a, ++b;
  return static_cast<unsigned char>(*a) - static_cast<unsigned char>(*b);
}

// Never called, but the vtable of an abstract class names it.
int _purecall() { return 0; }

// A stack grows only by touching its next page, so a prologue calls this before it takes RAX bytes. It may
// change no register but R10, R11 and the flags.
__attribute__((naked)) void __chkstk() {
  asm(R"(
      lea 8(%rsp), %r10
      mov %r10, %r11
      sub %rax, %r11
  1:  sub $4096, %r10
      cmp %r11, %r10
      cmovb %r11, %r10
      testb $0, (%r10)
      cmp %r11, %r10
      ja 1b
      ret
  )");
}
}
