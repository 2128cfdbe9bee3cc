// Text for people at a terminal.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lib/module/integrity.h"

namespace kiln::cli {

/// `name` as it is, or quoted and escaped if it holds control characters.
std::string displayName(std::string_view name);

using Row = std::vector<std::string>;
/// `alignment` has an 'l' or an 'r' for each column.
void printTable(const std::vector<Row>& rows, std::string_view alignment);

std::string_view toString(Checked checked);

}  // namespace kiln::cli
