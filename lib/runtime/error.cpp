#include "lib/runtime/error.h"

namespace kiln::runtime {

void Message::put(char character) {
  if (length_ + 1 == sizeof(text_)) return;
  text_[length_++] = character;
  text_[length_] = '\0';
}

const char* Message::appendUpToBlank(const char* pattern) {
  for (; *pattern != '\0'; ++pattern) {
    if (pattern[0] == '{' && pattern[1] == '}') return pattern + 2;
    put(*pattern);
  }
  return pattern;
}

void Message::append(const char* text) {
  while (*text != '\0') put(*text++);
}

void Message::append(int64_t number) {
  if (number < 0) put('-');
  uint64_t rest = number < 0 ? 0 - static_cast<uint64_t>(number) : number;
  char digits[20];
  int count = 0;
  do {
    digits[count++] = static_cast<char>('0' + rest % 10);
  } while ((rest /= 10) != 0);
  while (count > 0) put(digits[--count]);
}

void Message::append(DLDataType dtype) {
  switch (dtype.code) {
    case kDLInt: format("int{}", dtype.bits); break;
    case kDLUInt: format("uint{}", dtype.bits); break;
    case kDLFloat: format("float{}", dtype.bits); break;
    case kDLBfloat: format("bfloat{}", dtype.bits); break;
    default: format("DLPack type {} of {} bits", dtype.code, dtype.bits);
  }
  if (dtype.lanes != 1) format(" with {} lanes", dtype.lanes);
}

void Message::append(Span<const int64_t> shape) {
  put('[');
  for (const int64_t& size : shape) format(&size == shape.items ? "{}" : ", {}", size);
  put(']');
}

}  // namespace kiln::runtime
