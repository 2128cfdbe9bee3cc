// The words of the graph's text. Each method first skips blanks and comments, but never the end of a line.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kiln {

class TextScanner {
 public:
  explicit TextScanner(std::string_view text) : text_(text) {}

  int line() const;
  /// The next character; a newline at the end of the text.
  char peek();
  bool atEnd() { return peek() == '\n' && position_ == text_.size(); }
  /// Whether `token` comes next. One that ends in a letter must end a word.
  bool sees(std::string_view token);
  bool accept(std::string_view token);
  void expect(std::string_view token);
  [[noreturn]] void refuse(std::string_view expected);
  void skipEmptyLines();
  void endLine();

  /// Letters, digits, underscores and dots.
  std::string word();
  /// Undoes `quote`.
  std::string quoted();
  /// The text of a number, which may be "inf" or "nan".
  std::string number();
  int64_t integer();

 private:
  std::string_view text_;
  size_t position_ = 0;
};

/// Refuses text that is not a number.
double toReal(const std::string& number);
int64_t toInteger(const std::string& number);

}  // namespace kiln
