// Where expression nodes are made. They live as long as the process.
#include <algorithm>
#include <bit>
#include <deque>
#include <mutex>
#include <unordered_set>

#include "lib/ir/index_algebra.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

constexpr int64_t kUnbounded = Range::kUnbounded;

int64_t saturate(__int128 value) {
  return static_cast<int64_t>(std::clamp<__int128>(value, -kUnbounded, kUnbounded));
}
bool isUnbounded(int64_t bound) { return bound <= -kUnbounded || bound >= kUnbounded; }

Range sumRange(Range a, Range b) {
  return {a.min <= -kUnbounded || b.min <= -kUnbounded ? -kUnbounded : saturate(__int128{a.min} + b.min),
          a.max >= kUnbounded || b.max >= kUnbounded ? kUnbounded : saturate(__int128{a.max} + b.max)};
}

Range productRange(Range a, Range b) {
  const auto [low, high] = std::minmax(
      {__int128{a.min} * b.min, __int128{a.min} * b.max, __int128{a.max} * b.min, __int128{a.max} * b.max});
  return {saturate(low), saturate(high)};
}

Range quotientRange(Range a, Range b) {
  const auto quotient = [](int64_t x, int64_t y) { return isUnbounded(x) ? x : algebra::floorDiv(x, y); };
  const int64_t least = std::max<int64_t>(b.min, 1);
  const int64_t most = std::max<int64_t>(b.max, 1);
  Range range{quotient(a.min, a.min < 0 ? least : most), quotient(a.max, a.max < 0 ? most : least)};
  if (b.min <= 0) range = {std::min<int64_t>(range.min, 0), std::max<int64_t>(range.max, 0)};
  return range;
}

Range hull(Range a, Range b) { return {std::min(a.min, b.min), std::max(a.max, b.max)}; }

Range rangeOf(const ExprNode& node) {
  if (node.dtype != DType::Index) return {};
  const auto arg = [&](int i) { return node.args[i]->range; };
  switch (node.op) {
    case Op::Const: return {saturate(node.intValue), saturate(node.intValue)};
    case Op::Lane: return {0, node.lanes - 1};
    case Op::Add: return sumRange(arg(0), arg(1));
    case Op::Mul: return productRange(arg(0), arg(1));
    case Op::Div: return quotientRange(arg(0), arg(1));
    case Op::Mod: {
      const int64_t most = isUnbounded(arg(1).max) ? kUnbounded : std::max<int64_t>(arg(1).max - 1, 0);
      return {0, arg(0).min >= 0 ? std::min(arg(0).max, most) : most};
    }
    case Op::Min: return {std::min(arg(0).min, arg(1).min), std::min(arg(0).max, arg(1).max)};
    case Op::Max: return {std::max(arg(0).min, arg(1).min), std::max(arg(0).max, arg(1).max)};
    case Op::Select: return hull(arg(1), arg(2));
    case Op::Extract:
    case Op::Rotate: return arg(0);
    case Op::Cast: return node.args[0]->dtype == DType::Bool ? Range{0, 1} : Range{};
    default: return {};
  }
}

struct StructureOf {
  size_t operator()(const ExprNode* node) const {
    size_t hash = (static_cast<size_t>(node->op) * 31 + static_cast<size_t>(node->dtype)) * 31 + node->lanes;
    const auto mix = [&](uint64_t value) { hash = (hash ^ value) * 0x9e3779b97f4a7c15 + (hash >> 29); };
    mix(node->intValue);
    mix(std::bit_cast<uint64_t>(node->floatValue));
    mix(std::hash<Expr>()(node->definition));
    for (const Expr arg : node->args) mix(arg->id);
    return hash;
  }
  bool operator()(const ExprNode* a, const ExprNode* b) const {
    return a->op == b->op && a->dtype == b->dtype && a->lanes == b->lanes && a->args == b->args &&
           a->intValue == b->intValue && a->definition == b->definition &&
           std::bit_cast<uint64_t>(a->floatValue) == std::bit_cast<uint64_t>(b->floatValue);
  }
};

Expr store(ExprNode node) {
  struct Pool {
    std::mutex mutex;
    std::deque<ExprNode> nodes;
    std::unordered_set<const ExprNode*, StructureOf, StructureOf> byStructure;
  };
  static Pool& pool = *new Pool;  // Never destroyed, so that expressions in statics stay valid.
  const std::lock_guard lock(pool.mutex);
  const bool isVar = node.op == Op::Var;
  const bool isShared = !isVar || node.definition.defined();
  if (isShared) {
    if (const auto found = pool.byStructure.find(&node); found != pool.byStructure.end()) return Expr(*found);
  }
  if (!isVar) node.range = rangeOf(node);
  node.id = pool.nodes.size() + 1;
  if (isVar) node.newestVar = node.id;
  const ExprNode* stored = &pool.nodes.emplace_back(std::move(node));
  if (isShared) pool.byStructure.insert(stored);
  return Expr(stored);
}

}  // namespace

Expr algebra::intern(Op op, DType dtype, Exprs args, int64_t intValue) {
  ExprNode node{.op = op, .dtype = dtype, .args = std::move(args), .intValue = intValue};
  for (const Expr arg : node.args) {
    KILN_CHECK(arg->lanes == 1 || node.lanes == 1 || arg->lanes == node.lanes);
    node.lanes = std::max(node.lanes, arg->lanes);
    node.newestVar = std::max(node.newestVar, arg->newestVar);
    node.length = std::min(node.length + arg->length, UINT16_MAX);
  }
  if (op == Op::Pack) node.lanes = static_cast<int>(node.args.size());
  if (op == Op::Extract) node.lanes = 1;
  return store(std::move(node));
}

Expr algebra::symbolFor(Expr size) {
  return store({.op = Op::Var,
                .dtype = DType::Index,
                .range = size->range,
                .name = "size",
                .typical = typicalValue(size),
                .definition = size});
}

Expr Expr::intConst(DType dtype, int64_t value) {
  // Estimates do their arithmetic on sizes, so most calls are for these.
  constexpr int64_t kSmall = 4096;
  thread_local std::vector<Expr> small(kSmall);
  if (dtype == DType::Index && value >= 0 && value < kSmall) {
    if (!small[value].defined()) small[value] = store({.op = Op::Const, .dtype = dtype, .intValue = value});
    return small[value];
  }
  return store({.op = Op::Const, .dtype = dtype, .intValue = wrapTo(dtype, value)});
}

Expr Expr::floatConst(DType dtype, double value) {
  KILN_CHECK(dtype == DType::F32 || dtype == DType::F64);
  if (dtype == DType::F32) value = static_cast<float>(value);
  return store({.op = Op::Const, .dtype = dtype, .floatValue = value});
}

Expr laneIndex(int lanes) {
  return lanes == 1 ? Expr(0) : store({.op = Op::Lane, .dtype = DType::Index, .lanes = lanes});
}

Expr makeSymbol(std::string name, Range range, int64_t typical) {
  return store(
      {.op = Op::Var, .dtype = DType::Index, .range = range, .name = std::move(name), .typical = typical});
}

Expr makeCounter(std::string name, Expr bound) {
  const int64_t most =
      isUnbounded(bound->range.max) ? kUnbounded : std::max<int64_t>(bound->range.max - 1, 0);
  return store(
      {.op = Op::Var, .dtype = DType::Index, .range = {0, most}, .name = std::move(name), .bound = bound});
}

Expr makeVar(std::string name, DType dtype, int lanes, Range range) {
  return store({.op = Op::Var, .dtype = dtype, .lanes = lanes, .range = range, .name = std::move(name)});
}

}  // namespace kiln
