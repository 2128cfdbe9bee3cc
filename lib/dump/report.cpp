#include "lib/dump/report.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "lib/dump/dot.h"
#include "lib/dump/json.h"
#include "lib/support/error.h"
#include "lib/support/parallel.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

constexpr std::string_view kPage =
#include "report_page.inc"
    ;
constexpr std::string_view kPlaceOfData = "{{data}}";

template <typename Map, typename ToJson>
std::string objectOf(const Map& map, ToJson valueOf) {
  return "{" +
         join(map, ",",
              [&](const auto& entry) { return toJson(entry.first) + ":" + valueOf(entry.second); }) +
         "}";
}

std::chrono::seconds timeForDrawings() {
  const char* text = std::getenv("KILN_DRAWING_SECONDS");
  if (text == nullptr) return std::chrono::seconds(10);
  int seconds = 0;
  const char* end = text + std::strlen(text);
  const auto [stop, error] = std::from_chars(text, end, seconds);
  if (error != std::errc() || stop != end || seconds < 0)
    fail("KILN_DRAWING_SECONDS is '{}', but must be a whole number of seconds", text);
  return std::chrono::seconds(seconds);
}

// The smallest go first, so that one large graph does not use up the time of all the others.
std::vector<Drawing> drawAll(const std::vector<std::string>& graphs) {
  std::vector<size_t> order(graphs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return std::ranges::count(graphs[i], '\n'); });
  const auto deadline = std::chrono::steady_clock::now() + timeForDrawings();
  std::vector<Drawing> drawings(graphs.size());
  parallelFor(std::ssize(order), [&](int64_t i) { drawings[order[i]] = draw(graphs[order[i]], deadline); });
  return drawings;
}

std::string jsonOf(const Drawing& drawing) {
  return fmt::format(R"({{"svg":{},"ranOutOfTime":{}}})", toJson(drawing.svg), drawing.ranOutOfTime);
}

}  // namespace

std::string toHtml(const Report& report) {
  // Most passes leave most graphs as they were, and those share a drawing.
  std::vector<std::string> graphs;
  const std::string stages = join(report.stages, ",", [&](const Report::Stage& stage) {
    if (graphs.empty() || graphs.back() != stage.dot) graphs.push_back(stage.dot);
    return fmt::format(R"({{"drawing":{},"dump":{}}})", graphs.size() - 1, stage.json);
  });
  const std::string data = fmt::format(
      R"({{"stages":[{}],"drawings":[{}],"plan":{},"sources":{},"milliseconds":{},"failure":{}}})", stages,
      join(drawAll(graphs), ",", jsonOf), report.plan,
      objectOf(report.sources, [](const std::string& text) { return toJson(text); }),
      objectOf(report.milliseconds, [](double time) { return fmt::format("{}", time); }),
      toJson(report.failure));
  return std::string(kPage).replace(kPage.find(kPlaceOfData), kPlaceOfData.size(), data);
}

}  // namespace kiln
