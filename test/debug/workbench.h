// A folder to run `kiln` in, and the models that these tests share.
#pragma once

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cstdlib>

#include "lib/support/file.h"
#include "lib/support/output_file.h"
#include "lib/support/temporary_folder.h"
#include "test/onnx/text_model.h"

namespace kiln::test {

using testing::AllOf;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::Not;

/// Three layers, each with a kernel of its own.
constexpr const char* kLayers = R"((float[batch, 8] x, float[8, 8] w1, float[8, 8] w2, float[8, 8] w3)
    => (float[batch, 8] y) {
  a = MatMul(x, w1)
  first = Tanh(a)
  b = MatMul(first, w2)
  second = Relu(b)
  y = MatMul(second, w3)
})";

/// `square` is too large for fp16, and `y` is not.
constexpr const char* kOverflow = R"((float16[4, 32] x, float16[32, 32] w) => (float16[4, 32] y) {
  gain = Constant<value = float {1000.0}>()
  scale = Cast<to = 10>(gain)
  a = MatMul(x, w)
  large = Mul(a, scale)
  square = Mul(large, large)
  y = Softmax(square)
  })";

constexpr const char* kLoop = R"((float[n, 4] x, int64 trips) => (float[n, 4] y, float[t, n, 4] all) {
  y, all = Loop<body = step (int64 i, bool go, float[n, 4] state) => (bool more, float[n, 4] next, float[n, 4] kept) {
    more = Identity(go)
    next = Sin(state)
    kept = Concat<axis = 0>(next)
  }>(trips, , x)
})";

struct Outcome {
  int status;
  std::string out, err;
};

inline void PrintTo(const Outcome& outcome, std::ostream* stream) {
  *stream << "status " << outcome.status << "\n" << outcome.out << outcome.err;
}

struct Workbench : testing::Test {
  Outcome shell(const std::string& command) const {
    const int status = std::system(fmt::format("cd '{}' && ({}) >out 2>err", folder.path(), command).c_str());
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read("out"), read("err")};
  }
  Outcome kiln(const std::string& words) const { return shell(fmt::format("'{}' {}", KILN_PROGRAM, words)); }
  std::string read(const std::string& name) const { return readFile(folder.file(name)); }
  void write(const std::string& name, std::string_view text) const { writeFile(folder.file(name), text); }

  TemporaryFolder folder;
  const std::string demo = std::string(std::getenv("KILN_SOURCE_DIR")) + "/models/demo3d";
};

}  // namespace kiln::test
