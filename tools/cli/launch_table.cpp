#include "tools/cli/launch_table.h"

#include <nlohmann/json.hpp>

#include "lib/support/error.h"
#include "lib/support/text.h"
#include "tools/cli/display.h"

namespace kiln::cli {
namespace {

using Json = nlohmann::json;

void printTableOf(const Json& metadata) {
  std::vector<Row> rows = {
      {"launch", "blocks", "threads", "registers", "shared", "occupancy", "bytes", "est. us", ""}};
  int64_t count = 0, totalBytes = 0;
  double totalMicroseconds = 0;
  for (const Json& kernel : metadata.at("kernels")) {
    for (const Json& launch : kernel.at("launches")) {
      const auto number = [&](const char* field) { return launch.at(field).get<int64_t>(); };
      const double microseconds = launch.at("estimated_us");
      std::vector<std::string> notes;
      if (number("rounds") != 1) notes.push_back(fmt::format("{} rounds", number("rounds")));
      if (number("spilled_bytes") > 0) notes.emplace_back("spills registers");
      if (launch.at("leaves_card_idle")) notes.emplace_back("leaves most of the card idle");
      rows.push_back({displayName(launch.at("name").get<std::string>()), std::to_string(number("blocks")),
                      std::to_string(number("threads")),
                      number("registers") > 0 ? std::to_string(number("registers")) : "",
                      displayBytes(number("shared_bytes")),
                      fmt::format("{:.0f}%", 100 * launch.at("occupancy").get<double>()),
                      displayBytes(number("bytes")), fmt::format("{:.1f}", microseconds), join(notes, ", ")});
      count += number("rounds");
      totalBytes += number("rounds") * number("bytes");
      totalMicroseconds += static_cast<double>(number("rounds")) * microseconds;
    }
  }
  fmt::print("\n");
  printTable(rows, "lrrrrrrrl");
  fmt::print(
      "\n{} launches move {}. Estimate for {}: {:.3f} ms, from its code and the card's data sheet; it is not "
      "a "
      "measurement.\n",
      count, displayBytes(totalBytes), displayName(metadata.at("estimated_for").get<std::string>()),
      totalMicroseconds / 1000);
}

}  // namespace

void printLaunches(const ModuleInfo& info) {
  try {
    const Json metadata = Json::parse(info.json);
    if (metadata.contains("estimated_for")) printTableOf(metadata);
  } catch (const Json::exception&) {
    fail("the module's metadata is damaged; copy or compile it again");
  }
}

}  // namespace kiln::cli
