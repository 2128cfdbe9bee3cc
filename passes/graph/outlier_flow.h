// Where outliers can come from, and where it would show if a product spread them.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "lib/graph/graph.h"

namespace kiln {

/// Whether some of the conv's outputs read nothing but padding.
bool hasWindowsInPadding(const Node& conv);

/// Of one graph, without its regions. Its parameters may hold anything, and its results are seen.
class OutlierFlow {
 public:
  enum class Origin : uint8_t {
    /// It has none, or has passed a norm over the whole volume, after which all its values depend on them.
    None,
    /// It has only those of the operands of earlier products.
    Products,
    /// It may have others, from an input or from an op that makes them.
    Fresh,
  };

  explicit OutlierFlow(const Graph& graph);

  Origin originOf(const Value* value) const;
  /// False if each path from it sums over the whole volume before anything can drop an outlier. Every result
  /// then depends on the outlier, and is as large.
  bool isExposed(const Value* value) const { return exposed_.contains(value); }

 private:
  Origin originAfter(const Node& node) const;
  bool exposes(const Node& node, int operand) const;
  bool spansVolume(const Value* whole, const Shape& reduced) const;
  bool normalizesVolume(const Node& node) const;

  int convRank_ = 0;  ///< The highest of any conv's operands.
  std::unordered_map<const Value*, Origin> origins_;
  std::unordered_set<const Value*> exposed_;
  /// What later gets places beside it that do not depend on it, such as padding. A product must not spread
  /// into those the NaNs with which a norm has filled the volume.
  std::unordered_set<const Value*> beforeNewPlaces_;
};

}  // namespace kiln
