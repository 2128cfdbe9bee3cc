#include "test/onnx/operator_manual.h"

#include "lib/onnx/limits.h"
#include "lib/onnx/op_table.h"

namespace kiln {
namespace {

using namespace frontend;  // NOLINT(google-build-using-namespace)

constexpr std::string_view kIntroduction = R"(# Operators

<!-- Generated from the importer's table. To update: KILN_UPDATE_DOCS=1 ctest --test-dir build -R Manual -->

Kiln imports the {count} ops below, up to opset {opset}, each with the meaning that it has at the model's opset. Model-local
functions are inlined. An attribute or an input that Kiln does not read is an error.

- **Types:** bool, integers of 8 to 64 bits, f16, bf16, f32 and f64; the 8-, 4- and 2-bit types for casts and
  quantization. Strings and complex numbers are refused, and so are 6-bit floats and the string,
  image-decoding, training and `ai.onnx.ml` ops.
- **Operands** may be run-time inputs unless a note says "constant". For such an operand the error prints the
  `--const` flag to add.
- **Sequences and optionals** are resolved at compile time. They cannot be a model's inputs or outputs. A list that a
  Loop appends to may have a dynamic length, and can then be stacked, joined, indexed and measured.
- **Ranks** are static. After a Squeeze or an If that drops a size only when it is 1, the next nodes run in a variant
  for each case until they agree again. An output whose rank depends on data is refused.
- **A dim's name** makes two sizes one only where the model compares them, so a source and a target may both be
  `sequence`. `--dim` applies to all of that name.
- **External data**, with links resolved, must lie under the model's folder or under the folder that the model file
  resolves to.

## Limits

| What | Limit |
|---|---|
| Rank of a tensor | {rank} |
| Nesting of subgraphs and functions | {nesting} |
| Nodes, with functions inlined and loops over sequences unrolled | {nodes} |
| Length of a sequence or of a list of sizes | {length} |
| A constant that the model computes from smaller ones | {folded} GiB |
| A symbolic input dim that `--dim` does not bound | {dim} |
)";

}  // namespace

std::string operatorManual() {
  std::string tables;
  size_t count = 0;
  for (const Family& family : onnxFamilies()) {
    count += family.ops.size();
    tables += fmt::format("\n## {}\n\n| Op | From opset | Notes |\n|---|---|---|\n", family.title);
    for (const OnnxOp& op : family.ops)
      tables += fmt::format("| {} | {} | {} |\n", op.name, op.since, op.note);
  }
  return fmt::format(kIntroduction, fmt::arg("count", count), fmt::arg("opset", kNewestOpset),
                     fmt::arg("rank", kMaxRank), fmt::arg("nesting", kMaxNesting),
                     fmt::arg("nodes", kMaxNodes), fmt::arg("length", kMaxListLength),
                     fmt::arg("folded", kMaxFoldedBytes >> 30), fmt::arg("dim", kMaxInputDim)) +
         tables;
}

}  // namespace kiln
