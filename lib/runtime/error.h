// A context's last failure. Functions of the runtime return false once they have recorded one.
#pragma once

#include "kiln/module.h"
#include "lib/runtime/system.h"

namespace kiln::runtime {

/// Text in a buffer of its own, cut off where that ends.
class Message {
 public:
  const char* text() const { return text_; }
  void clear() { text_[length_ = 0] = '\0'; }

  /// Each "{}" in `pattern` stands for the next value.
  template <typename... Values>
  void format(const char* pattern, Values... values) {
    ((pattern = appendUpToBlank(pattern), append(values)), ...);
    append(pattern);
  }

  /// Returns what follows the first "{}".
  const char* appendUpToBlank(const char* pattern);
  void put(char character);
  void append(const char* text);
  void append(int64_t number);
  void append(DLDataType dtype);
  void append(Span<const int64_t> shape);

 private:
  char text_[4096] = {};  // Has room for the head of an OpenCL build log.
  size_t length_ = 0;
};

struct Error {
  KilnStatus status = KILN_OK;
  Message message;

  /// Returns false, for the caller to pass on.
  template <typename... Values>
  bool fail(KilnStatus newStatus, const char* pattern, Values... values) {
    status = newStatus;
    message.clear();
    message.format(pattern, values...);
    return false;
  }
  template <typename... Values>
  bool refuse(const char* pattern, Values... values) {
    return fail(KILN_INVALID_ARGUMENT, pattern, values...);
  }
  bool outOfMemory() { return fail(KILN_OUT_OF_MEMORY, "the host is out of memory"); }
};

}  // namespace kiln::runtime
