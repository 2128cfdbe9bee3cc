// What selection prices besides a node's own time: other forms of a conv, layouts, and the module's size.
#include "passes/graph/selection.h"

#include <gmock/gmock.h>

#include "lib/driver/backends.h"
#include "lib/driver/compiler.h"
#include "lib/kernel/plan.h"
#include "lib/module/module.h"
#include "lib/support/temporary_folder.h"
#include "test/harness/harness.h"
#include "test/harness/unguarded.h"

namespace kiln::test {
namespace {

using namespace ops;
using testing::HasSubstr;

// The same estimates on every machine.
const CompileOptions kOptions = {.arch = "x86-64"};

const Node& convIn(const Graph& graph) {
  return **std::ranges::find_if(graph.nodes, [](const auto& node) { return node->is("conv"); });
}

TEST(ConvForms, ConvolveBeforeUpsampling) {
  for (const Ints& pads : {Ints{1, 1, 1}, Ints{2, 0, 1}}) {
    Case c;
    const Val x = repeat(c.input({1, 24, 7, c.symbol("h", 9), 17}), {1, 1, 2, 3, 2});
    c.output(
        convolve(max(normalize(x, {2, 3, 4}, 1e-5), 0), c.weight({16, 24, 3, 3, 3}), {.padsBefore = pads}) +
        c.weight({16, 1, 1, 1}));
    EXPECT_TRUE(c.matches(kOptions));
    splitNorms(c.model.graph, *makeBackend(kOptions));
    delayUpsampling(c.model.graph);
    chooseConvForms(c.model.graph, *makeBackend(kOptions), {});
    EXPECT_EQ(convIn(c.model.graph).inputs[0]->shape()[2], 7);
  }
}

TEST(ConvForms, ConvolveASkipConnectionApartFromAnUpsampling) {
  for (const bool isSkipFirst : {false, true}) {
    Case c;
    const Val up = repeat(c.input({1, 48, 6, 7, 8}), {1, 1, 2, 2, 2}), skip = c.input({1, 8, 12, 14, 16});
    c.output(convolve(concat(isSkipFirst ? Vals{skip, up} : Vals{up, skip}, 1), c.weight({16, 56, 3, 3, 3})) +
             1);
    EXPECT_TRUE(c.matches(kOptions));
    EXPECT_EQ(c.kernelsUsing(".conv."), 2);
  }
}

// A transposed conv whose filter is as long as its stride, with a bias.
Val spreadOut(Case& c, Val x, const Ints& strides, int64_t channels) {
  Window window{strides, strides, Ints(strides.size(), 1), Exprs(strides.size(), 0)};
  for (size_t axis = 0; axis < strides.size(); ++axis) window.size.push_back(x.dim(axis + 2) * strides[axis]);
  return convTranspose(x, c.weight(joined({x.dim(1).value(), channels}, strides)), window) +
         c.weight(joined({channels}, Ints(strides.size(), 1)));
}

TEST(ConvForms, MergeATransposedConvIntoTheConvAfterIt) {
  struct Stage {
    Ints strides, filter;
    ConvForm form;
    bool isSkipFirst;
  };
  const Stage stages[] = {{{2, 2, 2}, {3, 3, 3}, {}, false},
                          {{1, 2, 3}, {3, 3, 3}, {}, true},
                          {{2, 2, 2}, {1, 3, 3}, {}, true},
                          {{2, 2, 2}, {3, 2, 3}, {.padsBefore = {0, 1, 1}, .padsAfter = {1, 0, 1}}, false}};
  for (const auto& [strides, filter, form, isSkipFirst] : stages) {
    Case c;
    const Val up = spreadOut(c, c.input({2, 16, 9, 14, 19}), strides, 40);
    const Val skip = c.input(withDim(up.shape(), 1, 8));
    c.output(convolve(concat(isSkipFirst ? Vals{skip, up} : Vals{up, skip}, 1),
                      c.weight(joined({16, 48}, filter)), form));
    EXPECT_TRUE(c.matches(kOptions));
    const auto backend = makeBackend(kOptions);
    expandTransposedConvs(c.model.graph, *backend);
    foldConstants(c.model.graph);
    chooseConvForms(c.model.graph, *backend, {});
    EXPECT_TRUE(std::ranges::none_of(c.model.graph.nodes, [](const auto& node) {
      return node->is("concat");
    })) << toString(toShape(strides));
  }
}

// Its table has room for one output at each end that meets padding.
TEST(ConvForms, GiveABiasItsBordersUnderAnyFilterAndSize) {
  for (const int64_t taps : {3, 5}) {
    Case c;
    const Val up = spreadOut(c, c.input({1, 16, 12, taps == 3 ? c.symbol("w", 13) : Expr(13)}), {2, 2}, 40);
    c.output(convolve(up, c.weight({16, 40, taps, taps})));
    EXPECT_TRUE(c.matches(kOptions)) << taps;
  }
}

TEST(ConvForms, LeaveAMergedDecoderStageNoPassOfItsOwn) {
  Case c;
  const auto activated = [](Val x) {
    const Val y = normalize(x, {2, 3, 4}, 1e-5);
    return max(y, y * 0.1);
  };
  const Val skip = activated(convolve(c.input({1, 4, 18, 28, 38}), c.weight({16, 4, 3, 3, 3})));
  const Val deep = activated(convolve(skip, c.weight({16, 16, 3, 3, 3}), {.strides = {2, 2, 2}}));
  const Val merged =
      convolve(concat({spreadOut(c, deep, {2, 2, 2}, 40), skip}, 1), c.weight({16, 56, 3, 3, 3}));
  c.output(moments(merged, {2, 3, 4}).second);
  const CompileOptions options = {.arch = "x86-64", .typicalThreads = 1};
  EXPECT_TRUE(c.matches(options));
  const TemporaryFolder folder;
  const Plan plan = compile(std::move(c.model), options, folder.file("m.so"));
  const auto isLarge = [](const KernelSummary& kernel) {
    return kernel.bytes > 16 * 18 * 28 * 38 * sizeof(float);
  };
  EXPECT_EQ(std::ranges::count_if(plan.kernels, isLarge), 4) << "two convs down, and two up";
}

TEST(ConvForms, TakeADilatedConvToWinograd) {
  Case c;
  const Val y = convolve(c.input({2, 32, 15, 16, c.symbol("w", 17)}), c.weight({32, 32, 3, 3, 3}),
                         {.dilations = {2, 2, 3}});
  c.output(transpose(y + 1, {0, 2, 3, 4, 1}));  // Channels-last, so that no transposition is counted.
  EXPECT_TRUE(c.matches(kOptions));
  EXPECT_EQ(c.kernelsUsing("winograd"), 1);
  EXPECT_TRUE(c.matches(unguarded(kOptions)));
  EXPECT_EQ(c.impls.size(), 2);
  EXPECT_TRUE(c.matches({.arch = "x86-64", .selection = {.isRecorded = [](const Node&) { return true; }}}));
  EXPECT_EQ(c.kernelsUsing("winograd"), 0);
}

TEST(ConvForms, MultiplyByOnlyTheTapsThatAPhaseUses) {
  for (const int64_t pad : {0, 1, 2}) {
    Case c;
    const Expr width = c.symbol("w", 3);
    const Window window{{3, 3, 3}, {2, 2, 2}, {1, 1, 1}, {pad, 1, 0}, {7 - pad, 4, 2 * width + 1}};
    c.output(convTranspose(c.input({2, 256, 3, 2, width}), c.weight({256, 12, 3, 3, 3}), window) +
             c.weight({12, 1, 1, 1}));
    EXPECT_TRUE(c.matches(kOptions));
    expandTransposedConvs(c.model.graph, *makeBackend(kOptions));
    foldConstants(c.model.graph);
    chooseConvForms(c.model.graph, *makeBackend(kOptions), {});
    EXPECT_EQ(convIn(c.model.graph).inputs[1]->shape(), (Shape{27 * 12, 256, 1, 1, 1}));
  }
}

TEST(ConvForms, FillTheLanesOfAThinConv) {
  const CompileOptions options{.arch = "x86-64-v4"};
  Case c;
  c.output(convolve(c.input({1, 2, 6, 9, c.symbol("w", 29)}), c.weight({2, 2, 3, 3, 3})));
  EXPECT_TRUE(c.matches());
  chooseConvForms(c.model.graph, *makeBackend(options), {});
  EXPECT_EQ(convIn(c.model.graph).output()->shape()[1], 16);
  EXPECT_TRUE(c.matches());
}

TEST(ConvForms, TakeAStridedStemAndSmallGroupsToWinograd) {
  Case stem, groups;
  stem.output(
      convolve(stem.input({1, 1, 25, 24, 27}), stem.weight({32, 1, 7, 7, 7}), {.strides = {2, 2, 2}}));
  groups.output(convolve(groups.input({1, 56, 9, 12, 13}), groups.weight({104, 14, 3, 3, 3}), {.groups = 4}));
  for (const auto& [c, convs] : {std::pair(&stem, 1), {&groups, 4}}) {
    EXPECT_TRUE(c->matches(kOptions));
    EXPECT_EQ(c->kernelsUsing("winograd"), convs);
    c->inputs[0].setDouble(5000, NAN);
    EXPECT_TRUE(c->matches(kOptions));
  }
}

TEST(ConvForms, KeepANanInItsGroupAfterANorm) {
  Case c;
  const Val x = normalize(c.input({1, 48, 9, 12, 13}), {2, 3, 4}, 1e-5);
  c.output(convolve(x, c.weight({96, 6, 3, 3, 3}), {.groups = 8}));
  c.inputs[0].setDouble(0, NAN);
  EXPECT_TRUE(c.matches());
}

TEST(ConvForms, DropTheTapsThatOnlyMeetPadding) {
  // A causal conv's first frame, and a dilation as large as the image.
  const std::tuple<Ints, ConvForm, Ints> layers[] = {
      {{1, 32, 1, 9, 10}, {.padsBefore = {2, 1, 1}, .padsAfter = {0, 1, 1}}, {1, 3, 3}},
      {{1, 32, 6, 5, 12}, {.dilations = {6, 6, 1}}, {1, 1, 3}}};
  for (const auto& [input, form, filter] : layers) {
    Case c;
    c.output(convolve(c.input(toShape(input)), c.weight({32, 32, 3, 3, 3}), form));
    EXPECT_TRUE(c.matches(kOptions));
    chooseConvForms(c.model.graph, *makeBackend(kOptions), {});
    EXPECT_EQ(convIn(c.model.graph).get<Ints>("kernel"), filter);
    EXPECT_NE(convIn(c.model.graph).inputs[1]->constant(), nullptr)
        << "or it could not be rounded to 16 bits";
  }
}

TEST(ConvForms, KeepTheTapsThatALargerInputWouldMeet) {
  Case c;
  c.output(convolve(c.input({1, 32, c.symbol("frames", 1), 9, 10}), c.weight({32, 32, 3, 3, 3})));
  chooseConvForms(c.model.graph, *makeBackend(kOptions), {});
  EXPECT_EQ(convIn(c.model.graph).get<Ints>("kernel"), (Ints{3, 3, 3}));
}

// The norm fills a channel with NaNs, but what follows has places that do not depend on it.
TEST(Guards, KeepANormsNansFromThePlacesThatAMaskOrAGapLeaves) {
  const std::function<Val(Case&, Val)> steps[] = {
      [](Case&, Val x) { return select(x.builder().iota({1, 1, 1, 24}, 3) < 5, x, 0); },
      [](Case& c, Val x) {
        return convTranspose(x, c.weight({16, 16, 1, 1}), {{1, 1}, {1, 5}, {1, 1}, {0, 0}, {12, 116}});
      },
      [](Case& c, Val x) {
        return convTranspose(x, c.weight({16, 1, 1, 1}), {{1, 1}, {1, 5}, {1, 1}, {0, 0}, {12, 116}}, 16);
      }};
  for (const auto& step : steps) {
    Case c;
    c.output(convolve(step(c, normalize(c.input({1, 16, 12, 24}), {2, 3}, 1e-5)), c.weight({16, 16, 3, 3})));
    c.inputs[0].setDouble(0, NAN);
    EXPECT_TRUE(c.matches(forcing("winograd.f4x4"))) << &step - steps;
  }
}

TEST(Guards, AreNotNeededAfterANormAndItsActivation) {
  Case c;
  const Val y = normalize(c.input({1, 16, 12, 24}), {2, 3}, 1e-5), isNegative = y < 0;
  isNegative->producer->marks.isContinuous = true;  // As the importer marks LeakyRelu's.
  c.output(convolve(select(isNegative, y * 0.1, y), c.weight({16, 16, 3, 3})));
  c.inputs[0].setDouble(0, NAN);
  EXPECT_TRUE(c.matches(forcing("winograd.f4x4")));
  const std::vector<std::string> kernels = c.impls;
  EXPECT_TRUE(c.matches(unguarded(forcing("winograd.f4x4"))));
  EXPECT_EQ(kernels, c.impls);
}

TEST(ErrorGains, GrowWithActivationsAndNotWithProducts) {
  const auto gainOfInput = [](bool activates) {
    Case c;
    const Val first = c.input({1, 8, 9, 9});
    Val x = convolve(first, c.weight({8, 8, 3, 3}));
    for (int layer = 0; layer < 6; ++layer)
      x = convolve(activates ? max(x, 0) : x * 2, c.weight({8, 8, 3, 3}));
    c.output(x);
    return errorGainsIn(c.model.graph).at(first.value());
  };
  EXPECT_LT(gainOfInput(false), 2);
  EXPECT_GT(gainOfInput(true), 10);
}

TEST(ConvForms, YieldOnlyToAFlagThatConcernsTheConv) {
  const auto isReformed = [](int64_t outputs, int64_t dilation, const SelectionOptions& selection) {
    Case c;
    c.output(convolve(c.input({1, outputs, 16, 16, 32}), c.weight({outputs, outputs, 3, 3, 3}),
                      {.dilations = Ints(3, dilation)}));
    chooseConvForms(c.model.graph, *makeBackend({.arch = "x86-64-v4"}), selection);
    return !c.model.graph.results[0]->producer->is("conv");
  };
  EXPECT_TRUE(isReformed(64, 2, {.forced = {"matmul"}}));
  EXPECT_FALSE(isReformed(64, 2, {.forced = {"direct"}}));
  // Lattices keep the weight as it is, and several positions at once enlarge it.
  EXPECT_TRUE(isReformed(64, 2, {.maxWeightGrowth = 8}));
  EXPECT_TRUE(isReformed(2, 1, {}));
  EXPECT_FALSE(isReformed(2, 1, {.maxWeightGrowth = 8}));
}

// No pass knows this op, so whatever they do about it follows from its definition.
TEST(ANewOp, KeepsFastArithmeticAwayIfItsDefinitionSaysThatItJumps) {
  for (const Response response : {Response::Smooth, Response::Jumps}) {
    const OpDef sign{.name = "atan",
                     .pattern = Pattern::Elementwise,
                     .operands = 1,
                     .infer = definitionOf("atan").infer,
                     .element =
                         [](const Node&, Operands& in, const Exprs& index) {
                           return select(in.load(0, index) < 0, constant(DType::F32, -1), 1);
                         },
                     .response = [=](const Node&, int) { return response; }};
    Case c;
    Val x = c.input({1, 32, 8, 16, 16});
    for (int layer = 0; layer < 2; ++layer) x = convolve(x, c.weight({32, 32, 3, 3, 3}));
    c.output(atan(x));
    c.model.graph.results[0]->producer->op = &sign;
    const CompileOptions options{.arch = "x86-64-v3", .precision = "fp16"};
    Compilation compilation(options);
    compilation.start(std::move(c.model));
    compilation.runPasses();
    compilation.lower();
    const bool isSmooth = response == Response::Smooth;
    const auto isWinograd = [](const KernelSummary& kernel) {
      return kernel.impl.find("winograd") != std::string::npos;
    };
    EXPECT_EQ(precisionUsedBy(compilation.plan, targetOf(options)),
              isSmooth ? Precision::Fp16 : Precision::Fp32);
    EXPECT_EQ(std::ranges::any_of(compilation.plan.kernels, isWinograd), isSmooth);
  }
}

TEST(Selection, WritesPlanesOnlyWhereTheyAreWanted) {
  Case c;
  Val x = convolve(c.input({1, 3, 40, 40}), c.weight({32, 3, 3, 3}));
  for (int layer = 0; layer < 2; ++layer) x = max(convolve(x, c.weight({32, 32, 1, 1})), 0);
  c.output(softmax(convolve(convolve(x, c.weight({32, 32, 3, 3})), c.weight({32, 32, 1, 1})), {1}));
  EXPECT_TRUE(c.matches(kOptions, kModelBound));
  EXPECT_EQ(c.kernelsUsing("planar"), 1);
  EXPECT_THAT(c.impls.end()[-2], HasSubstr("planar"));
}

TEST(Selection, GivesUpALittleTimeForASmallerModule) {
  Case c;
  c.output(convolve(c.input({1, 32, 64, 64, 64}), c.input({32, 32, 3, 3, 3})));
  c.output(convolve(c.input({1, 128, 4, 8, 8}), c.input({128, 128, 3, 3, 3})));
  const auto backend = makeBackend(kOptions);
  selectImplementations(c.model.graph, *backend, {});
  double seconds = 0, bytes = 0, leastSeconds = 0, bytesOfFastest = 0;
  for (const auto& node : c.model.graph.nodes) {
    std::vector<Choice::Option> considered;
    const std::vector<Candidate> all = candidatesFor(*node, *backend, {}, considered);
    const Candidate fastest = std::ranges::min(all, {}, &Candidate::seconds);
    const Candidate& chosen = *std::ranges::find(all, node->choice.config, &Candidate::config);
    seconds += chosen.seconds, bytes += chosen.weightBytes;
    leastSeconds += fastest.seconds, bytesOfFastest += fastest.weightBytes;
  }
  EXPECT_LT(bytes, bytesOfFastest);
  EXPECT_LT(seconds, 1.04 * leastSeconds);
}

TEST(Selection, GivesADeepStackSmallerTilesAtItsStartInSixteenBits) {
  Case c;
  Val x = c.input({1, 32, 48, 48});
  for (int layer = 0; layer < 24; ++layer) x = max(convolve(x, c.weight({32, 32, 3, 3})), 0);
  c.output(x);
  const auto backend = makeBackend({.arch = "cascadelake", .precision = "fp16", .typicalThreads = 1});
  selectImplementations(c.model.graph, *backend, {});
  std::vector<double> errors;
  for (const auto& node : c.model.graph.nodes) {
    if (node->is("conv"))
      errors.push_back(backend->implementationOf(*node)->addedRoundingError(*node, node->choice.config));
  }
  EXPECT_LT(errors.front(), errors.back());
}

TEST(Selection, PlansForTheTypicalThreadCount) {
  Case c;
  c.output(convolve(c.input({1, 32, 16, 32, 32}), c.weight({32, 32, 3, 3, 3})));
  const TemporaryFolder folder;
  const Plan plan =
      compile(std::move(c.model), {.arch = "x86-64", .typicalThreads = 64}, folder.file("m.so"));
  walk(plan.steps, [&](const Step& step) {
    const auto* launch = std::get_if<step::Launch>(&step);
    if (launch != nullptr && plan.kernels[launch->kernel].flops > 1e8)
      EXPECT_GE(substitute(launch->blocks, {{threadCount(), 64}}).value(), 48);
  });
}

TEST(PlainWeights, GiveTheSameAnswerFromASmallerFile) {
  for (const char* tile : {"winograd.f4x4x4", "winograd.f1x2x4"}) {
    Case c;
    c.output(convolve(max(convolve(c.input({1, 70, 4, 8, 8}), c.weight({64, 70, 3, 3, 3})), 0),
                      c.weight({60, 64, 3, 3, 3})));
    CompileOptions options = forcing(tile);
    const Tensor folded = c.run(options)[0];
    options.plainWeights = true;
    EXPECT_LT(relativeError(c.run(options)[0], folded), 1e-6);
    const TemporaryFolder folder;
    compile(std::move(c.model), options, folder.file("m.so"));
    std::optional<Module> first(folder.file("m.so"));
    Module module(folder.file("m.so"));
    EXPECT_LT(module.info().weightBytes, 1.2 * (70 + 60) * 64 * 27 * sizeof(float));
    first->run(c.inputs);
    // The transformed weights belong to neither context, and outlive the one that made them.
    EXPECT_LT(module.activationBytes(), module.info().weightBytes);
    first.reset();
    EXPECT_LT(relativeError(module.run(c.inputs)[0], folded), 1e-6);
  }
}

}  // namespace
}  // namespace kiln::test
