#include "tools/cli/display.h"

#include <algorithm>
#include <cctype>

#include "lib/support/text.h"

namespace kiln::cli {

std::string displayName(std::string_view name) {
  const bool isPlain = std::ranges::none_of(name, [](unsigned char c) { return std::iscntrl(c) != 0; });
  return isPlain ? std::string(name) : quote(name);
}

std::string_view toString(Checked checked) {
  if (checked == Checked::Everything) return "the code, the tables and the weights match their checksums";
  if (checked == Checked::Nothing) return "the module has no checksums; compile it again to add them";
  return "the code and the tables match their checksums, but the weights are not beside the module";
}

void printTable(const std::vector<Row>& rows, std::string_view alignment) {
  std::vector<size_t> widths(alignment.size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      line += (alignment[i] == 'r' ? padding + row[i] : row[i] + padding) + "  ";
    }
    fmt::print("{}\n", line.erase(line.find_last_not_of(' ') + 1));
  }
}

}  // namespace kiln::cli
