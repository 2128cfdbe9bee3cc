// What modules say that they move, and what the test driver counts.
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "lib/module/module.h"
#include "lib/support/file.h"
#include "lib/support/text.h"
#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

using namespace ops;
using Json = nlohmann::json;
using testing::HasSubstr;

CompileOptions onHopper(const std::string& precision, std::vector<std::string> forced = {}) {
  return {
      .target = "cuda", .arch = "sm_90", .precision = precision, .selection = {.forced = std::move(forced)}};
}

struct Traffic : OnCuda {
  /// The metadata's kernels, where each launch also has the driver's counts.
  static Json counted(const Case& c, const CompileOptions& options) {
    const CompiledCase file(c, options);
    const ScopedVariable counts("KILN_CUDA_SIM_COUNTS", file.folder.file("counts"));
    Module module(file.path);
    module.run(c.inputs);
    const std::vector<std::string> lines = split(readFile(file.folder.file("counts")), '\n');
    Json kernels = Json::parse(module.info().json)["kernels"];
    size_t next = 0;
    for (Json& kernel : kernels) {
      for (Json& launch : kernel["launches"]) launch.update(Json::parse(lines.at(next++)));
    }
    EXPECT_EQ(lines.at(next), "");
    return kernels;
  }

  static Val channelsLast(Case& c, Shape shape) {
    Ints order = firstAxes(std::ssize(shape));
    std::rotate(order.begin() + 1, order.end() - 1, order.end());
    return transpose(c.input(shape), order);
  }
};

TEST_F(Traffic, TheMetadataHasTheBytesThatMove) {
  Case c;
  const auto layer = [&](Val x, int64_t filter) {
    return max(convolve(x, c.weight({32, x.dim(1).value(), filter, filter})), 0);
  };
  const Val skip = layer(c.input({1, 16, 24, 24}), 3);
  c.output(softmax(layer(concat({layer(layer(skip, 3), 1), skip}, 1), 3), {1}));
  for (CompileOptions options : {onHopper("fp16", {"mma"}), onHopper("fp32", {"conv.winograd"})}) {
    // The driver counts whole sectors, and a guard's tensors are smaller than one.
    options.disabledPasses = {"guard-products"};
    for (const Json& kernel : counted(c, options)) {
      for (const Json& launch : kernel["launches"]) {
        const double moved = launch["distinct_reads"].get<double>() + launch["distinct_writes"].get<double>();
        EXPECT_EQ(launch["name"], launch["launch"]);
        EXPECT_NEAR(launch["bytes"], moved, 0.01 * moved) << launch;
        if (kernel["launches"].size() == 1) EXPECT_NEAR(kernel["bytes"], moved, 0.01 * moved) << kernel;
      }
    }
  }
}

TEST_F(Traffic, AHaloFetchesEachInputAboutOnce) {
  Case c;
  c.output(convolve(c.input({1, 32, 8, 8, 16}, DType::F16), c.weight({32, 32, 3, 3, 3}, DType::F16)));
  const auto fetched = [&](const std::string& impl) {
    return counted(c,
                   onHopper("fp32",
                            {impl + ":tile_m=128,tile_n=32,split_k=1"}))[1]["launches"][0]["requested_reads"]
        .get<int64_t>();
  };
  // Each of the eight blocks reads all the weights.
  constexpr int64_t kInputBytes = 2 * 32 * 8 * 8 * 16, kWeightBytes = 8 * 2 * 32 * 32 * 27;
  EXPECT_LT(fetched("mma.halo") - kWeightBytes, 2 * kInputBytes);
  EXPECT_GT(fetched("mma.direct") - kWeightBytes, 15 * kInputBytes);
}

TEST_F(Traffic, AStridedStemLoadsWholeRows) {
  Case c;
  c.output(convolve(c.input({1, 3, 16, 112, 111}), c.weight({64, 3, 3, 7, 7}), {.strides = {1, 2, 2}}));
  EXPECT_TRUE(c.matches(onHopper("fp16"), 5e-4));
  const auto fetched = [&](const CompileOptions& options) {
    int64_t bytes = 0;
    for (const Json& kernel : counted(c, options))
      bytes += kernel["launches"][0]["requested_reads"].get<int64_t>();
    return bytes;
  };
  EXPECT_LT(2 * fetched(onHopper("fp16")), fetched(onHopper("fp16", {"mma.direct"})));
}

TEST_F(Traffic, ProductsMeetNoBankConflicts) {
  const std::vector<std::pair<std::string, std::string>> schedules = {{"fp32", "conv.direct"},
                                                                      {"fp32", "fused.winograd"},
                                                                      {"tf32", "mma.direct"},
                                                                      {"fp16", "mma.direct"},
                                                                      {"fp16", "mma.halo"}};
  Case c;
  for (const int64_t stride : {1, 2})
    c.output(
        convolve(channelsLast(c, {1, 16, 16, 32}), c.weight({64, 32, 3, 3}), {.strides = {stride, stride}}));
  c.output(convolve(channelsLast(c, {1, 16, 16, 4}), c.weight({32, 4, 3, 3})));
  for (const auto& [precision, impl] : schedules) {
    for (const Json& kernel : counted(c, onHopper(precision, {impl}))) {
      for (const Json& launch : kernel["launches"]) {
        EXPECT_EQ(launch["load_conflicts"], 0) << kernel;
        EXPECT_EQ(launch["store_conflicts"], 0) << kernel;
      }
    }
  }
}

TEST_F(Traffic, LaunchesFillTheCardAndLeaveANormOnlyItsLastStep) {
  Case c;
  const Val x = transpose(c.input({1, 32, 32, 32, 64}), {0, 4, 1, 2, 3});
  const Val y = normalize(convolve(x, c.weight({64, 64, 3, 3, 3})), {2, 3, 4}, 1e-5, true);
  c.output(transpose(y, {0, 2, 3, 4, 1}));
  const CompiledCase file(c, onHopper("fp16"));
  const Json kernels = Json::parse(Module(file.path).info().json)["kernels"];
  ASSERT_EQ(kernels.size(), 2);
  EXPECT_EQ(kernels[0]["launches"].size(), 2);
  for (const Json& kernel : kernels) EXPECT_GE(kernel["launches"][0]["blocks"], 132) << kernel;
}

TEST(Inspect, EstimatesEachLaunchAndFlagsAnIdleCard) {
  const auto inspect = [](const std::string& impl) {
    Case c;
    c.output(matmul(c.input({256, 4096}), c.input({4096, 256})));
    const CompiledCase file(c, onHopper("fp32", {impl}));
    EXPECT_EQ(
        std::system(
            fmt::format("'{}' inspect {} >{}", KILN_PROGRAM, file.path, file.folder.file("out")).c_str()),
        0);
    return readFile(file.folder.file("out"));
  };
  const std::string crowded = inspect("tiled:tile_m=64,tile_n=64,part_m=4,part_n=4,split_k=1");
  EXPECT_THAT(crowded, testing::ContainsRegex(
                           "k0_matmul +16 +256 +[0-9]+ .*% +8.7 MB .*leaves most of the card idle"));
  EXPECT_THAT(crowded, testing::ContainsRegex("Estimate for H100: .* not a measurement"));
  EXPECT_THAT(inspect("tiled"), testing::Not(HasSubstr("idle")));
}

}  // namespace
}  // namespace kiln::test
