// Where windows lie, and the overlays that sum them.
#include <gmock/gmock.h>

#include <cmath>
#include <thread>

#include "lib/driver/compiler.h"
#include "lib/module/inputs.h"
#include "lib/module/module.h"
#include "lib/support/temporary_folder.h"
#include "passes/graph/windows/slide_windows.h"
#include "passes/graph/windows/window_rules.h"
#include "test/harness/harness.h"

namespace kiln::test {
namespace {

using namespace ops;
using testing::HasSubstr;

// Among these are sizes at which exact arithmetic gives another count, or rounds a start the other way.
TEST(WindowRules, PlaceNnUnetsWindowsAsDoublesDo) {
  const Expr extent = makeSymbol("extent", {1, kLongestVolumeAxis}, 1);
  const Expr index = makeSymbol("index", {0, kLongestVolumeAxis}, 0);
  int otherCounts = 0, otherStarts = 0;
  for (const auto& [window, tenths] : {std::pair{16, 5}, {90, 7}, {96, 7}, {12, 3}, {128, 8}, {7, 10}}) {
    const double step = tenths / 10.0;
    const WindowPositions positions = placeWindows(max(extent, window), window, {.overlap = 1 - step});
    const Expr start = positions.startOf(index);
    for (int64_t length = 0; length < 700; ++length) {
      const auto at = [&](Expr e, int64_t i) {
        return evaluate(e, [&](Expr symbol) { return symbol == extent ? length + window : i; });
      };
      const auto gaps = static_cast<int64_t>(std::ceil(static_cast<double>(length) / (window * step)));
      ASSERT_EQ(at(positions.count, 0), gaps + 1) << window << " " << step << " " << length;
      otherCounts += gaps != ceilDiv(length * 10, window * tenths).value();
      ASSERT_EQ(at(start, 0), 0);
      for (int64_t i = 1; i <= gaps; ++i) {
        const bool isTie = 2 * (i * length % gaps) == gaps;
        if (!isTie && i > 2 && i < gaps) continue;
        const double expected = std::nearbyint(static_cast<double>(length) / gaps * i);
        ASSERT_EQ(at(start, i), expected) << window << " " << step << " " << length << " " << i;
        otherStarts += expected != std::nearbyint(static_cast<double>(i * length) / gaps);
      }
    }
  }
  EXPECT_GT(otherCounts, 0);
  EXPECT_GT(otherStarts, 0);
}

int copiesIn(const Case& c, const CompileOptions& options = {}) {
  Compilation compilation(options);
  compilation.start({clone(c.model.graph), c.model.outputNames});
  compilation.runPasses();
  compilation.lower();
  int copies = 0;
  walk(compilation.plan.steps, [&](const Step& step) { copies += std::holds_alternative<step::Copy>(step); });
  return copies;
}

TEST(Overlay, AddsAConvsResultToABoxInPlace) {
  Case c;
  const Val data = exp(c.input({1, 5, 20, c.symbol("width", 30)}));
  const Val patch = convolve(c.input({1, 16, 9, 11}), c.weight({5, 16, 3, 3}));
  const Exprs starts = {0, 0, 7, data.dim(3) - 12};
  c.output(overlay(data, box(data, starts, patch.shape()) + patch, starts));
  for (const char* impl : {"direct", "winograd", "generic"}) {
    EXPECT_TRUE(c.matches(forcing(impl)));
    EXPECT_THAT(c.impls.back(), testing::AllOf(HasSubstr(impl), HasSubstr("conv")));
    EXPECT_EQ(copiesIn(c, forcing(impl)), 0);
  }
}

TEST(Overlay, CopiesDataThatIsStillNeeded) {
  Case c;
  const Val x = c.input({6, 40}), patch = c.input({2, 9}), kept = exp(x), moved = abs(x);
  c.output(overlay(x, patch, {1, 3}));
  c.output(overlay(kept, patch, {4, 31}) + kept);
  c.output(overlay(moved, box(moved, {0, 0}, {5, 39}), {1, 1}));
  EXPECT_TRUE(c.matches());
  EXPECT_EQ(copiesIn(c), 3);
}

TEST(Overlay, TakesViewsAndConstantsForData) {
  Case c;
  const Val patch = c.input({2, 3});
  c.output(overlay(transpose(c.input({7, 5}), {1, 0}), patch, {3, 4}));
  c.output(overlay(c.weight({4, 4}), patch, {0, 1}));
  EXPECT_TRUE(c.matches());
  EXPECT_TRUE(c.matches({.level = 0}));
}

TEST(SlideWindows, BlendsInTheHeadAndCopiesNothing) {
  Case c;
  const Val hidden = max(convolve(c.input({1, 2, 8, 16}), c.weight({16, 2, 3, 3})), 0);
  c.output(convolve(hidden, c.weight({3, 16, 1, 1})));
  slideWindows(c.model.graph, {}, {.mirroredAxes = {0, 1}});
  c.inputs = {seededTensor(DType::F32, {2, 2, 21, 19}, 1)};
  EXPECT_TRUE(c.matches());
  EXPECT_EQ(copiesIn(c), 0);

  Compilation compilation({});
  compilation.start({clone(c.model.graph), c.model.outputNames});
  compilation.runPasses();
  compilation.lower();
  const auto blendsInAConv = [](const KernelSite& site) {
    return site.group->regions[0].results[0]->producedBy("overlay") != nullptr &&
           hasLoops(anchorOf(*site.group));
  };
  EXPECT_EQ(std::ranges::count_if(compilation.sites, blendsInAConv), 1);
}

TEST(SlideWindows, ProgressFollowsTheWindowsDone) {
  constexpr double kWindows = 5 * 3;
  Case c;
  c.output(convolve(convolve(c.input({1, 1, 16, 16}), c.weight({64, 1, 3, 3})), c.weight({64, 64, 7, 7})));
  slideWindows(c.model.graph, {}, {.overlap = 0, .argmax = true});
  const TemporaryFolder folder;
  const Plan plan = compile(std::move(c.model), {}, folder.file("case.so"));
  const Module module(folder.file("case.so"));

  struct Watch {
    int64_t heaviest;
    int windowsDone = 0, reports = 0;
  } watch{std::ranges::max_element(plan.kernels, {}, &KernelSummary::flops) - plan.kernels.begin()};
  const KilnRunOptions options{
      .size = sizeof(options),
      .observer =
          [](void* user, KilnContext*, int32_t operation) {
            auto& watch = *static_cast<Watch*>(user);
            if (operation != watch.heaviest) return 0;
            ++watch.windowsDone;
            std::this_thread::sleep_for(std::chrono::milliseconds(70));  // Which makes a report due.
            return 0;
          },
      .user = &watch,
      .progress =
          [](const KilnProgress* progress) {
            auto& watch = *static_cast<Watch*>(progress->user);
            ++watch.reports;
            EXPECT_NEAR(progress->fraction * kWindows, watch.windowsDone, 1.5);
            return 0;
          }};
  Tensor volume(DType::F32, {1, 1, 80, 48});
  Ints shape = volume.shape();
  const DLTensor input{volume.bytes(), {kDLCPU, 0}, volume.rank(), {kDLFloat, 32, 1}, shape.data()};
  DLTensor output{};
  module.check(module.api().run(module.context(), &input, &output, &options));
  EXPECT_EQ(watch.windowsDone, kWindows);
  EXPECT_GE(watch.reports, kWindows);
}

}  // namespace
}  // namespace kiln::test
