#include "lib/dump/report.h"

#include "lib/dump/dot.h"
#include "lib/dump/json.h"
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

}  // namespace

std::string toHtml(const Report& report) {
  // Most passes leave most graphs as they were, and those share a drawing.
  std::vector<std::string> graphs;
  const std::string stages = join(report.stages, ",", [&](const Report::Stage& stage) {
    if (graphs.empty() || graphs.back() != stage.dot) graphs.push_back(stage.dot);
    return fmt::format(R"({{"drawing":{},"dump":{}}})", graphs.size() - 1, stage.json);
  });
  std::vector<std::string> drawings(graphs.size());
  parallelFor(std::ssize(graphs), [&](int64_t i) { drawings[i] = toJson(drawSvg(graphs[i]).value_or("")); });

  const std::string data = fmt::format(
      R"({{"stages":[{}],"drawings":[{}],"plan":{},"sources":{},"milliseconds":{},"failure":{}}})", stages,
      join(drawings, ","), report.plan,
      objectOf(report.sources, [](const std::string& text) { return toJson(text); }),
      objectOf(report.milliseconds, [](double time) { return fmt::format("{}", time); }),
      toJson(report.failure));
  return std::string(kPage).replace(kPage.find(kPlaceOfData), kPlaceOfData.size(), data);
}

}  // namespace kiln
