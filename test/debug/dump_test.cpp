// --dump-dir, the pass flags, and the report in a browser.
#include <filesystem>

#include "lib/support/text.h"
#include "test/debug/workbench.h"

namespace kiln::test {
namespace {

using testing::_;

constexpr std::string_view kAwkward = "q\" \\N &amp; */ </script><b>\nINJECTED";

struct Dumps : Workbench {
  Outcome kilnWith(const std::string& variables, const std::string& words) const {
    return shell(fmt::format("{} timeout 600 '{}' {}", variables, KILN_PROGRAM, words));
  }

  void writeAwkwardModel() const {
    write("m.txt", fmt::format(R"(symbol {0} from 1 to 64 typically 8
      graph(%{0}: f32[{0}, 8], %w: f32[8, 8]) {{
        %{0}'1 = matmul(%{0}, %w) from {0}
        %y = exp(%{0}'1) from "plain"
        return %y
      }}
      outputs {0})",
                               quote(kAwkward)));
  }
};

TEST_F(Dumps, AreTheSameOnEveryRunAndCompileBack) {
  const std::string compile = fmt::format("compile '{}/model.onnx' --dump-dir ", demo);
  ASSERT_THAT(kiln(compile + "a"), FieldsAre(0, "", _));
  ASSERT_THAT(kiln(compile + "b"), FieldsAre(0, "", _));
  EXPECT_THAT(shell("diff -rq a b"), FieldsAre(0, "", ""));
  for (const char* stage : {"00-import", "*-alter-op-layout", "*-fuse"}) {
    ASSERT_THAT(kiln(fmt::format("compile a/{}.txt -o again.so", stage)), FieldsAre(0, "", _));
    EXPECT_THAT(shell("cmp model.so again.so"), FieldsAre(0, "", "")) << stage;
  }
}

TEST_F(Dumps, AnEditTakesEffect) {
  write("m.onnx", serialize(kLayers));
  ASSERT_EQ(kiln("compile m.onnx --stop-after simplify | sed s/tanh/erf/ > edited.txt").status, 0);
  EXPECT_THAT(kiln("compile edited.txt --print-after fuse"),
              FieldsAre(0, AllOf(HasSubstr("erf("), Not(HasSubstr("tanh("))), _));
  EXPECT_THAT(kiln("verify edited.txt"), FieldsAre(0, HasSubstr("ok"), _));
}

TEST_F(Dumps, SurviveAFailedCompile) {
  write("m.onnx", serialize(kLayers));
  EXPECT_EQ(kiln("compile m.onnx --force-impl winograd --dump-dir d").status, 1);
  EXPECT_THAT(shell("cat d/*-fold-constants.2.txt"), FieldsAre(0, HasSubstr("matmul("), ""));
  EXPECT_THAT(read("d/report.html"), HasSubstr("select-implementations failed"));
}

TEST_F(Dumps, PassFlags) {
  write("m.onnx", serialize(kLayers));
  EXPECT_THAT(
      kiln("compile --list-passes"),
      FieldsAre(0, HasSubstr("\nfold-constants.2\nmark-exact\nchoose-conv-forms\nselect-implementations\n"),
                ""));
  EXPECT_THAT(kiln("compile m.onnx --print-before fuse --stop-after fuse --time-passes"),
              FieldsAre(0, testing::ContainsRegex("^# before fuse.*# after fuse.*fused\\("),
                        HasSubstr("ms  simplify")));
  EXPECT_FALSE(std::filesystem::exists(folder.file("m.so")));
  EXPECT_THAT(kiln("compile m.onnx --print-after fuze"), FieldsAre(1, "", HasSubstr("did you mean 'fuse'")));
}

TEST_F(Dumps, NamesStayText) {
  writeAwkwardModel();
  for (const char* target : {"cpu", "cuda --arch sm_80", "opencl"}) {
    ASSERT_THAT(kiln(fmt::format("compile m.txt --dump-dir d --target {}", target)), FieldsAre(0, "", _));
    EXPECT_THAT(shell("grep -rl -e '^INJECTED' -e '</script><b>' d m.h"), FieldsAre(1, "", "")) << target;
    EXPECT_THAT(shell("grep -rlF 'amp; */' d/kernels m.h"), FieldsAre(1, "", "")) << target;
  }
  EXPECT_THAT(shell("for f in d/*.json; do python3 -m json.tool $f >/dev/null || exit 1; done"),
              FieldsAre(0, "", ""));
}

struct Report : Dumps {
  void SetUp() override {
    if (shell("command -v chromium && command -v dot").status != 0)
      GTEST_SKIP() << "needs chromium and Graphviz";
  }

  /// Opens d/report.html and returns the value of `script`, which may use the page.
  std::string browse(const std::string& script) const {
    write("page.html", read("d/report.html") + R"(<script>
      const one = (selector) => document.querySelector(selector);
      const count = (selector) => document.querySelectorAll(selector).length;
      const type = (text) => { one("#search").value = text; one("#search").dispatchEvent(new Event("input")); };
      const pass = (name) => [...one("#passes").children].find((b) => b.firstChild.textContent === name).click();
      const answer = (() => {)" +
                           script + "})();\ndocument.documentElement.textContent = answer;</script>");
    return shell(
               "timeout 200 chromium --headless --no-sandbox --disable-gpu --disable-background-networking "
               "--host-resolver-rules='MAP * ~NOTFOUND' --user-data-dir=browser --dump-dom page.html")
        .out.substr(0, 4000);
  }
};

TEST_F(Report, ExplainsAWinogradConv) {
  const std::string compile = fmt::format("compile '{}/model.onnx' --force-impl winograd", demo);
  ASSERT_EQ(kiln(compile).status, 0);
  ASSERT_EQ(kiln("bench model.so --seconds 0 --profile --json > times.json").status, 0);
  ASSERT_EQ(kiln(compile + " --dump-dir d --profile times.json").status, 0);
  EXPECT_THAT(browse(R"(
    const facts = [`timed=${count(".timed") > 2}`, `arena=${count("footer rect") > 2}`];
    const box = [...document.querySelectorAll(".node")].find((node) => node.textContent.includes("winograd"));
    box.dispatchEvent(new MouseEvent("click", { bubbles: true }));
    facts.push(one("aside").textContent, `chosen=${one(".chosen").textContent}`);
    const before = box.getBoundingClientRect().width;
    one("#canvas").dispatchEvent(new WheelEvent("wheel", { deltaY: -300 }));
    facts.push(`zoomed=${box.getBoundingClientRect().width > before}`);
    pass("alter-op-layout");
    return [...facts, `follows=${one(".selected.changed").textContent.includes("winograd_conv")}`].join(" ");)"),
              AllOf(HasSubstr("timed=true arena=true"), HasSubstr("not legal: "), HasSubstr(".loop"),
                    HasSubstr("chosen=cpu.conv.winograd"), HasSubstr("zoomed=true follows=true")));
}

TEST_F(Report, ShowsAwkwardNamesAsText) {
  writeAwkwardModel();
  ASSERT_EQ(kiln("compile m.txt --dump-dir d").status, 0);
  EXPECT_THAT(browse(R"(
    type("injected");
    const name = 'q" \\N &amp; */ <' + '/script><b>';
    return `bold=${count("b")} panel=${one("aside").textContent.includes(name + "\nINJECTED")} ` +
           `box=${one(".selected").textContent.includes(name)}`;)"),
              HasSubstr("bold=0 panel=true box=true"));
}

TEST_F(Report, ListsAGraphThatTakesTooLongToDraw) {
  write("m.onnx", serialize(kLayers));
  write("dot", "#!/bin/sh\nexec sleep 700\n");
  ASSERT_EQ(shell("chmod +x dot").status, 0);
  ASSERT_EQ(kilnWith("PATH=$PWD:$PATH KILN_DRAWING_SECONDS=1", "compile m.onnx --dump-dir d").status, 0);
  EXPECT_THAT(browse(R"(return `${one("#notice").textContent} ${one("#canvas").textContent}`;)"),
              AllOf(HasSubstr("Graphviz ran out of time"), HasSubstr("MatMul_4")));
  EXPECT_THAT(kilnWith("KILN_DRAWING_SECONDS=soon", "compile m.onnx --dump-dir d"),
              FieldsAre(1, _, HasSubstr("whole number of seconds")));
}

TEST_F(Report, DrawsAndSearchesTwoThousandNodes) {
  std::string text = "graph(%v0: f32[8], %v1: f32[8]) {\n";
  for (int i = 2; i < 2002; ++i)
    text +=
        fmt::format("%v{0} = add(%v{1}, %v{2}) from \"layer{0}\"\n", i, i - 1, i - i % 4 - (i % 4 ? 0 : 4));
  write("m.txt", text + "return %v2001\n}\noutputs \"y\"");
  ASSERT_EQ(kilnWith("KILN_DRAWING_SECONDS=600", "compile m.txt --dump-dir d --stop-after import").status, 0);
  EXPECT_THAT(browse(R"(
    type("layer1999");
    const { top, bottom } = one(".selected").getBoundingClientRect();
    return `nodes=${count("svg .node")} matches=${count(".match")} visible=${top > 0 && bottom < innerHeight}`;)"),
              HasSubstr("nodes=2003 matches=1 visible=true"));
}

}  // namespace
}  // namespace kiln::test
