#include "lib/support/text.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace kiln {
namespace {

bool isDigit(char c) { return c >= '0' && c <= '9'; }
bool isLetter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

size_t editDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replace, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    if (c == separator) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

std::string displayBytes(int64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  double size = static_cast<double>(bytes) / 1000;
  std::string_view prefixes = "kMGT";
  for (; size >= 1000 && prefixes.size() > 1; size /= 1000) prefixes.remove_prefix(1);
  return fmt::format("{:.1f} {}B", size, prefixes[0]);
}

std::string toIdentifier(std::string_view name) {
  constexpr size_t kLongest = 48;
  std::string identifier;
  for (const char c : name.substr(name.size() - std::min(name.size(), kLongest))) {
    if (isLetter(c) || isDigit(c)) {
      identifier += c;
    } else if (!identifier.empty() && identifier.back() != '_') {
      identifier += '_';
    }
  }
  if (identifier.ends_with('_')) identifier.pop_back();
  return identifier.empty() || isDigit(identifier[0]) ? "v" + identifier : identifier;
}

std::string quote(std::string_view text) {
  std::string quoted = "\"";
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    const auto code = static_cast<unsigned char>(c);
    const auto touches = [&](char other) {
      return (i > 0 && text[i - 1] == other) || text.substr(i + 1).starts_with(other);
    };
    // These could end or start a comment, a trigraph or a tag.
    const bool isMarkup =
        (c == '*' && touches('/')) || (c == '?' && touches('?')) ||
        (c == '<' && !text.substr(i + 1).starts_with(' ') && !text.substr(i + 1).starts_with('='));
    if (code < ' ' || code > '~' || isMarkup) {
      quoted += fmt::format("\\{:03o}", code);
    } else {
      if (c == '"' || c == '\\') quoted += '\\';
      quoted += c;
    }
  }
  return quoted + '"';
}

std::string suggestion(std::string_view typed, const std::vector<std::string>& candidates) {
  const auto distance = [&](const std::string& candidate) { return editDistance(typed, candidate); };
  const auto closest = std::ranges::min_element(candidates, {}, distance);
  if (closest == candidates.end() || distance(*closest) > std::max<size_t>(2, typed.size() / 3)) return "";
  return fmt::format("; did you mean '{}'?", *closest);
}

}  // namespace kiln
