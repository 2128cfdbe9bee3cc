// The names of the core ops. Code writes one as a string, and a misspelt one does not compile.
#pragma once

#include <optional>
#include <string_view>

namespace kiln {

inline constexpr std::string_view kOpNames[] = {
    // elementwise.cpp
    "add", "sub", "mul", "div", "mod", "min", "max", "neg", "abs", "eq", "lt", "le", "not", "and", "or",
    "xor", "shl", "shr", "select", "sqrt", "floor", "ceil", "round", "exp", "log", "sin", "cos", "atan",
    "tanh", "erf", "pow", "cast", "bitcast", "copy",
    // movement.cpp, indexing.cpp
    "constant", "dims", "iota", "reshape", "transpose", "slice", "broadcast", "repeat", "pad", "overlay",
    "concat", "gather", "scatter",
    // rows.cpp, sequential.cpp
    "reduce", "arg_reduce", "softmax", "normalize", "moments", "cumulate", "arg_sort", "suppress",
    // grid.cpp
    "resample", "sample", "flood",
    // contraction.cpp, attention.cpp, quantized.cpp
    "conv", "conv_transpose", "integer_conv", "pool", "matmul", "integer_matmul", "attention", "quantize",
    "dequantize",
    // packed.cpp, low_bit.cpp
    "winograd_weight_transform", "winograd_conv", "packed_conv", "packed_matmul", "sparse_product",
    "low_bit_matmul",
    // control.cpp
    "guard", "read_dim", "draw", "if", "loop", "fused"};

class OpName {
 public:
  consteval OpName(const char* name) : OpName(find(name).value()) {}

  /// For a name that comes from outside.
  static constexpr std::optional<OpName> find(std::string_view name) {
    for (const std::string_view& known : kOpNames) {
      if (known == name) return OpName(&known);
    }
    return std::nullopt;
  }

  constexpr std::string_view text() const { return *text_; }
  constexpr operator std::string_view() const { return *text_; }
  constexpr bool operator==(const OpName&) const = default;

 private:
  constexpr explicit OpName(const std::string_view* text) : text_(text) {}
  const std::string_view* text_;
};

}  // namespace kiln
