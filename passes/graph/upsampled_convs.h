// A conv of an upsampled tensor is a transposed conv of the smaller one. The taps that would meet what one
// element became then take one multiplication: 8 for 27, where a 3x3x3 filter follows a doubling.
#pragma once

#include <optional>

#include "lib/graph/builder.h"

namespace kiln {

/// Each element of `source` becomes a block: of copies, or of what a pointwise conv makes from it, as in a
/// transposed conv whose filter is as long as its stride.
struct Upsampling {
  Value* source;
  Ints factors;                  ///< Along each spatial axis.
  const Node* mixing = nullptr;  ///< That conv, if there is one.
  Value* bias = nullptr;
  const Value* result = nullptr;

  /// The one that makes `input`, or else the first that makes a part of it, if it is a concat.
  static std::optional<Upsampling> behind(Value* input);
};

/// A ConvRewrite. The input may also be a skip connection joined to the upsampled tensor.
Val beforeUpsampling(GraphBuilder& g, const Node& conv);

}  // namespace kiln
