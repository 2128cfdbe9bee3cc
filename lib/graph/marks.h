// What the importer and the passes note on a node for later passes. Each mark is an attribute, so that it
// shows in a dump and survives `clone`.
#pragma once

#include <algorithm>
#include <string_view>

#include "lib/graph/graph.h"

namespace kiln {

class Mark {
 public:
  constexpr explicit Mark(std::string_view attribute) : attribute_(attribute) {}

  bool operator()(const Node& node) const { return node.attrs.contains(attribute_); }
  void setOn(Node& node) const { node.attrs.emplace(attribute_, int64_t{1}); }

 private:
  std::string_view attribute_;
};

/// A step of a formula that is continuous as a whole and makes no outliers, such as the comparison in a leaky
/// ReLU, the division in a sigmoid, or the floor in linear sampling.
inline constexpr Mark isContinuous("continuous");

/// The result feeds an op that is not continuous, so it must be that of plain f32 arithmetic: no Winograd, no
/// 16-bit operands or storage, and no flushing of denormals.
inline constexpr Mark isExact("exact");

inline bool hasExactMember(const Node& group) {
  return std::ranges::any_of(group.regions[0].nodes, [](const auto& member) { return isExact(*member); });
}

/// The product of input 0 with the scale, input 1, that a norm has found from it.
inline constexpr Mark isNormScaling("norm_scaling");

}  // namespace kiln
