// The graph's text, there and back.
#include "lib/graph/text.h"

#include "lib/support/error.h"
#include "passes/graph/passes.h"
#include "test/debug/workbench.h"

namespace kiln::test {
namespace {

constexpr std::string_view kSample = R"(after "import"
symbol n from 1 to 64 typically 8
symbol n'1 from 0 to inf typically 2
graph(%"a/b\012": f32[n, 2] order[1, 0], %x: f32[n'1, 2]) {
  %0: f32[1, 2] = constant() value={1e-07, -inf}
  %x'1: f32[n, 2] = add(%"a/b\012", %0) from "Add", "\"quoted\""
  %y: f32[n, 2] = normalize(%x'1) axes=[1] center=1 epsilon=1e-05
  return %y, %x
}
outputs "y", "x"
)";

std::string reprinted(std::string_view text) {
  const ParsedModel parsed = parseModel(text);
  verify(parsed.model.graph);
  return GraphText(parsed.model.graph).file(parsed.model.outputNames, parsed.lastPass);
}

std::string complaint(std::string_view node) {
  try {
    return reprinted(fmt::format("graph(%x: f32[2]) {{\n{}\nreturn %x\n}}\noutputs \"y\"", node));
  } catch (const UserError& error) {
    return error.what();
  }
}

TEST(GraphText, ReadsBackWhatItPrints) {
  EXPECT_EQ(reprinted(kSample), kSample);
  for (const char* source : {kLayers, kOverflow, kLoop}) {
    const Model model = TextModel(source).import();
    const std::string text = GraphText(model.graph).file(model.outputNames, "import");
    EXPECT_EQ(reprinted(text), text);
  }
}

TEST(GraphText, TestsAPassAsTextInAndTextOut) {
  Model model = parseModel(R"(graph(%x: f32[4]) {
    %a = exp(%x)  # Types may be left out.
    %b = exp(%x)
    %y = add(%a, %b)
    return %y
  }
  outputs "y")")
                    .model;
  eliminateCommonSubexpressions(model.graph);
  EXPECT_EQ(toString(model.graph), R"(graph(%x: f32[4]) {
  %a: f32[4] = exp(%x)
  %y: f32[4] = add(%a, %a)
  return %y
}
)");
}

TEST(GraphText, NamesTheLineAndTheMistake) {
  EXPECT_EQ(complaint("%y = frob(%x)"), "line 2: there is no op 'frob'");
  EXPECT_THAT(complaint("%y = exp(%z)"), HasSubstr("%z is not defined"));
  EXPECT_THAT(complaint("%x = exp(%x)"), HasSubstr("%x is defined twice"));
  EXPECT_THAT(complaint("%y = add(%x)"), HasSubstr("add needs 2 operands"));
  EXPECT_THAT(complaint("%y = transpose(%x) perm=[3]"), HasSubstr("an entry for each axis"));
  EXPECT_THAT(complaint("%y = concat(%x, %x) axis=1"), HasSubstr("an axis that its tensor has"));
  EXPECT_THAT(complaint("%y = matmul(%x, %x)"), HasSubstr("of at least 2"));
  EXPECT_THAT(complaint("%y: f32[3] = exp(%x)"), HasSubstr("exp makes it f32[2]"));
  EXPECT_THAT(complaint("%y = reshape(%x)"), HasSubstr("no attribute 'shape'"));
  EXPECT_THAT(complaint("%y = reshape(%x) shape=3"), HasSubstr("wrong kind"));
  EXPECT_THAT(complaint("%y: f32[99] = constant() value={1, ...}"), HasSubstr("only summarised"));
  EXPECT_THAT(complaint("%y: f32[" + std::string(100000, '(')), HasSubstr("nested"));
}

TEST(GraphText, RefusesTextThatIsCutShort) {
  for (size_t size = 0; size < kSample.size() - 1; ++size)
    EXPECT_THROW(parseModel(kSample.substr(0, size)), UserError) << size;
}

}  // namespace
}  // namespace kiln::test
