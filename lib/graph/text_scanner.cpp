#include "lib/graph/text_scanner.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

bool isInWord(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '.'; }

template <typename T, typename... Base>
T convert(std::string_view text, const char* kind, Base... base) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base...);
  if (error != std::errc() || end != text.data() + text.size()) fail("{} is not {}", quote(text), kind);
  return value;
}

}  // namespace

double toReal(const std::string& number) { return convert<double>(number, "a number"); }
int64_t toInteger(const std::string& number) { return convert<int64_t>(number, "a 64-bit integer"); }

int TextScanner::line() const {
  return 1 + static_cast<int>(std::ranges::count(text_.substr(0, position_), '\n'));
}

char TextScanner::peek() {
  position_ = std::min(text_.find_first_not_of(" \t\r", position_), text_.size());
  if (text_.substr(position_).starts_with('#'))
    position_ = std::min(text_.find('\n', position_), text_.size());
  return position_ < text_.size() ? text_[position_] : '\n';
}

bool TextScanner::sees(std::string_view token) {
  peek();
  const size_t end = position_ + token.size();
  return text_.substr(position_).starts_with(token) &&
         !(isInWord(token.back()) && end < text_.size() && isInWord(text_[end]));
}

bool TextScanner::accept(std::string_view token) {
  if (!sees(token)) return false;
  position_ += token.size();
  return true;
}

void TextScanner::expect(std::string_view token) {
  if (!accept(token)) refuse(fmt::format("'{}'", token));
}

void TextScanner::refuse(std::string_view expected) {
  constexpr size_t kShown = 20;
  if (peek() == '\n') fail("expected {}, but the {} ends", expected, atEnd() ? "text" : "line");
  const std::string_view rest = text_.substr(position_, kShown);
  fail("expected {} before {}", expected, quote(rest.substr(0, rest.find('\n'))));
}

void TextScanner::skipEmptyLines() {
  while (peek() == '\n' && !atEnd()) ++position_;
}

void TextScanner::endLine() {
  if (peek() != '\n') refuse("the end of the line");
  skipEmptyLines();
}

std::string TextScanner::word() {
  if (!isInWord(peek())) refuse("a name");
  const size_t start = position_;
  while (position_ < text_.size() && isInWord(text_[position_])) ++position_;
  return std::string(text_.substr(start, position_ - start));
}

std::string TextScanner::quoted() {
  expect("\"");
  const auto next = [&] {
    if (position_ >= text_.size() || text_[position_] == '\n') fail("a string is not closed");
    return text_[position_++];
  };
  std::string text;
  for (char c = next(); c != '"'; c = next()) {
    if (c == '\\' && (c = next()) != '\\' && c != '"') {
      const std::string digits = {c, next(), next()};
      c = static_cast<char>(convert<uint8_t>(digits, "an octal escape", 8));
    }
    text += c;
  }
  return text;
}

std::string TextScanner::number() {
  std::string text = accept("-") ? "-" : "";
  if (!isInWord(peek())) refuse("a number");
  text += word();
  if (text.ends_with('e') && accept("-")) return text + "-" + word();
  return text.ends_with('e') && accept("+") ? text + word() : text;
}

int64_t TextScanner::integer() { return toInteger(number()); }

}  // namespace kiln
