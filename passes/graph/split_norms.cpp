// A norm over an image or a volume becomes its statistics and the elementwise (x - center) * scale + shift.
// The statistics can then come from the kernel that makes x, and the rest joins the kernel that reads it.
//
// Exporters spell a group norm as a norm of x reshaped, followed by scales and shifts before and after the
// reshape back. All of those are moved onto the statistics, so that x keeps its own shape and layout.
#include <algorithm>
#include <unordered_map>

#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/match.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

using namespace ops;

// A shorter row stays in L1 between the passes of the plain `normalize`.
constexpr int64_t kLongRow = 512;

/// How the rows of a norm of reshape(x) lie in x: each axis of x is cut into some number of groups.
struct Grouping {
  Shape whole, groups;  ///< x's shape, and the number of groups along each axis.
  Shape kept;           ///< The view's shape, with 1 for each axis of a row.

  static std::optional<Grouping> of(const Shape& whole, const Shape& view, const Ints& axes) {
    Grouping grouping{whole, Shape(whole.size(), 1), view};
    for (const int64_t axis : axes) grouping.kept[axis] = 1;
    size_t own = 0;
    for (size_t axis = 0; axis < view.size(); ++axis) {
      if (grouping.kept[axis] == 1) continue;
      const Expr before = product({view.begin(), view.begin() + axis});
      while (own < whole.size() &&
             (whole[own] == 1 || product({whole.begin(), whole.begin() + own}) != before))
        ++own;
      if (own == whole.size() || !exactDiv(whole[own], view[axis])) return std::nullopt;
      grouping.groups[own++] = view[axis];
    }
    return grouping;
  }

  /// The axes of x that every row spans.
  Ints spanned() const {
    Ints axes = firstAxes(std::ssize(whole));
    std::erase_if(axes, [&](int64_t axis) { return groups[axis] != 1 || whole[axis] == 1; });
    return axes;
  }

  /// x's shape with 1 for each of those.
  Shape channels() const {
    Shape shape = whole;
    for (const int64_t axis : spanned()) shape[axis] = 1;
    return shape;
  }

  /// The same, with each axis split into its groups and their members.
  Shape members() const {
    Shape shape;
    for (size_t axis = 0; axis < whole.size(); ++axis)
      shape.insert(shape.end(), {groups[axis], *exactDiv(channels()[axis], groups[axis])});
    return shape;
  }

  Ints memberAxes() const {
    Ints axes;
    for (int64_t axis = 1; axis < 2 * std::ssize(whole); axis += 2) {
      if (members()[axis] != 1) axes.push_back(axis);
    }
    return axes;
  }

  /// A value for each row, as one for each of `channels()`.
  Val spread(Val perRow) const {
    Shape single = members();
    for (const int64_t axis : memberAxes()) single[axis] = 1;
    return reshape(broadcast(reshape(perRow, single), members()), channels());
  }
};

/// (x - center) * scale + shift, reshaped to the view. Without a center or a shift, that step is left out.
struct Norm {
  Value *x, *center, *scale, *shift;
  Grouping grouping;
};

// Each channel's copy of its group's moments, by one op. A member stands in as the two numbers that have its
// mean and variance, and the row of those lies along the next axis, which the statistics leave free.
std::optional<std::pair<Val, Val>> pooledMoments(GraphBuilder& g, Val means, Val variances,
                                                 const Grouping& grouping) {
  constexpr int64_t kMostMembers = 64;  // Each reads all of the others.
  const Ints within = grouping.memberAxes(), spanned = grouping.spanned();
  const int64_t axis = within[0] / 2;
  const Expr members = grouping.members()[within[0]];
  if (within.size() > 1 || std::ranges::count(spanned, axis + 1) == 0 ||
      members.asInt().value_or(INT64_MAX) > kMostMembers)
    return std::nullopt;
  const Shape channels = grouping.channels();
  const Expr groups = product({channels.begin(), channels.begin() + axis}) * grouping.groups[axis];
  const Expr rest = product({channels.begin() + axis + 1, channels.end()});
  const auto forEachMember = [&](Val perChannel) {
    return broadcast(reshape(perChannel, {groups, 1, members, 1, rest}), {groups, members, members, 2, rest});
  };
  const Val signs = g.constant(Tensor::ofDoubles(means.dtype(), {2, 1}, {-1, 1}));
  const Val pairs = forEachMember(means) + signs * sqrt(forEachMember(variances));
  const auto [center, variance] = moments(reshape(pairs, withDim(channels, axis + 1, 2 * members)), spanned);
  // With this note, a schedule that finds the members' moments may pool them itself.
  if (axis == 1) center->producer->attrs["pools"] = members.value();
  return std::pair(center, variance);
}

// The variance of a group is the mean of its members' variances plus the variance of their means.
Norm statisticsOf(GraphBuilder& g, Val x, const Node& node, const Grouping& grouping, bool savesLaunches) {
  const double epsilon = node.get<double>("epsilon");
  const Ints within = grouping.memberAxes();
  const auto byGroup = [&](Val perChannel) {
    return within.empty() ? perChannel : reshape(perChannel, grouping.members());
  };
  const auto scaleFor = [&](Val variance) { return grouping.spread(1 / sqrt(variance + epsilon)).value(); };
  if (!node.flag("center")) {
    const Val wide = cast(x, computeType(x.dtype()));
    const Val squares = byGroup(mean(wide * wide, grouping.spanned()));
    return {x.value(), nullptr, scaleFor(within.empty() ? squares : mean(squares, within)), nullptr,
            grouping};
  }
  const auto [means, variances] = moments(x, grouping.spanned());
  if (within.empty()) return {x.value(), means.value(), scaleFor(variances), nullptr, grouping};
  if (const auto pooled = savesLaunches ? pooledMoments(g, means, variances, grouping) : std::nullopt)
    return {x.value(), pooled->first.value(), (1 / sqrt(pooled->second + epsilon)).value(), nullptr,
            grouping};
  const auto [center, between] = moments(byGroup(means), within);
  return {x.value(), grouping.spread(center).value(), scaleFor(mean(byGroup(variances), within) + between),
          nullptr, grouping};
}

// The values from which only elementwise ops and padding lead to a conv.
ValueSet valuesBeforeConvs(Graph& graph) {
  return collectBackward(graph, [](const Node& node, bool isBeforeConv) {
    const bool passesOn = node.op->pattern == Pattern::Elementwise || node.is("pad") || node.is("gather");
    return node.is("conv") ? Values{node.inputs[0]} : passesOn && isBeforeConv ? node.inputs : Values{};
  });
}

class NormSplitter {
 public:
  NormSplitter(Graph& graph, bool savesLaunches)
      : beforeConvs_(valuesBeforeConvs(graph)), savesLaunches_(savesLaunches) {}

  Val visit(GraphBuilder& g, const Node& node) {
    const std::optional<Norm> norm = node.is("normalize") ? begin(g, node) : extend(g, node);
    if (!norm) return {};
    const Val x = g.wrap(norm->x);
    // Stored, so that a kernel's lanes find neighbouring channels side by side.
    const auto stored = [&](Value* small) {
      return small->producedBy("reshape") != nullptr ? copy(g.wrap(small)) : g.wrap(small);
    };
    Val y = cast(x, norm->scale->dtype());
    if (norm->center != nullptr) y = y - stored(norm->center);
    y = y * stored(norm->scale);
    y->producer->marks.isNormScaling = true;
    if (norm->shift != nullptr) y = y + stored(norm->shift);
    y = reshape(cast(y, x.dtype()), node.output()->shape());
    norms_.emplace(y.value(), *norm);
    return y;
  }

 private:
  std::optional<Norm> begin(GraphBuilder& g, const Node& node) const {
    Value* view = node.inputs[0];
    const Ints& axes = node.get<Ints>("axes");
    const bool isLong = typicalValue(product(permuted(view->shape(), axes))) >= kLongRow;
    for (Value* x : {view->producedBy("reshape") != nullptr ? view->producer->inputs[0] : view, view}) {
      const std::optional<Grouping> grouping = Grouping::of(x->shape(), view->shape(), axes);
      if (!grouping || grouping->spanned().empty()) continue;
      const bool overVolume = grouping->spanned().size() > 1 && isLong;
      const bool overChannels =
          grouping->spanned() == Ints{1} && x->rank() > 3 && beforeConvs_.contains(node.output());
      if (overVolume || overChannels || !grouping->memberAxes().empty())
        return statisticsOf(g, g.wrap(x), node, *grouping, savesLaunches_);
    }
    return std::nullopt;
  }

  std::optional<Norm> extend(GraphBuilder& g, const Node& node) const {
    if (!node.is("reshape") && !node.is("mul") && !node.is("add")) return std::nullopt;
    const auto input = std::ranges::find_if(
        node.inputs, [&](const Value* each) { return norms_.contains(each) && each->uses == 1; });
    if (input == node.inputs.end()) return std::nullopt;
    Norm norm = norms_.at(*input);
    const Grouping& grouping = norm.grouping;
    if (node.is("reshape")) {
      if (node.output()->shape() != grouping.whole) return std::nullopt;
      norm.grouping = {grouping.whole, grouping.channels(), grouping.channels()};
      return norm;
    }
    const Val operand = g.wrap(node.inputs[input == node.inputs.begin() ? 1 : 0]);
    if (!fitsWithin(operand.shape(), grouping.kept)) return std::nullopt;
    const Val wide = cast(operand, norm.scale->dtype());
    const Val factor =
        grouping.kept == grouping.channels() ? wide : grouping.spread(broadcast(wide, grouping.kept));
    if (node.is("add")) {
      norm.shift = (norm.shift != nullptr ? g.wrap(norm.shift) + factor : factor).value();
    } else {
      norm.scale = (g.wrap(norm.scale) * factor).value();
      if (norm.shift != nullptr) norm.shift = (g.wrap(norm.shift) * factor).value();
    }
    return norm;
  }

  const ValueSet beforeConvs_;
  const bool savesLaunches_;
  std::unordered_map<const Value*, Norm> norms_;
};

}  // namespace

void splitNorms(Graph& graph, const Backend& backend) {
  NormSplitter splitter(graph, backend.traits.hasCostlyLaunches);
  rewrite(graph, [&](GraphBuilder& g, Node& node) { return replaceWith(splitter.visit(g, node)); });
}

}  // namespace kiln
