// The generic row emitter: softmax, norms and reductions.
//
// A team of threads shares each row, and a block holds several teams. Whichever of row and position lies
// innermost in memory also varies fastest among the threads. A short row stays in registers between the
// passes over it; a long one is read again.
//
// Where a few long rows would leave most of the GPU idle, each is split among several blocks. Those cannot
// wait for each other, so every reduction over the row is then a stage of its own, which leaves a value for
// each part.
//
// A GPU with textures is slow at barriers, so there each thread works alone, on a row or on a texel of rows.
#include <algorithm>
#include <bit>
#include <numeric>

#include "backends/gpu/intrinsics.h"
#include "backends/gpu/schedules/schedules.h"
#include "backends/gpu/schedules/team.h"
#include "lib/kernel/knobs.h"

namespace kiln::gpu {
namespace {

constexpr int64_t kThreads = 256;
constexpr int64_t kMostKeptElements = 32;

int64_t powerOfTwoAtLeast(int64_t n) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max<int64_t>(n, 1))));
}

void place(Exprs& index, const Ints& axes, Expr flat, const Shape& extents) {
  const Exprs parts = unflatten(flat, permuted(extents, axes));
  for (size_t i = 0; i < axes.size(); ++i) index[axes[i]] = parts[i];
}

struct RowGeometry {
  Shape shape;
  Ints kept, reduced;  ///< Axes, in the order of memory.
  Expr rows, length;
  int64_t laneAxis = -1;
  int lanes = 1;
  int64_t team = 1, rowsPerBlock = 1;
  int64_t parts = 1;  ///< The blocks that share a row.
  bool isRowContiguous;

  RowGeometry(const Node& node, const GpuSpec& gpu) : shape(node.inputs[0]->shape()) {
    const TensorType& type = node.inputs[0]->type;
    const auto isReduced = [&](int64_t axis) { return std::ranges::count(node.get<Ints>("axes"), axis) > 0; };
    for (const int64_t axis : type.axisOrder()) (isReduced(axis) ? reduced : kept).push_back(axis);
    rows = product(permuted(shape, kept));
    length = product(permuted(shape, reduced));
    isRowContiguous = isReduced(innermostAxis(type));
    if (isRowContiguous) {
      laneAxis = innermostAxis(type);
      lanes = static_cast<int>(std::gcd(knownDivisor(shape[laneAxis]), 4));
    }
    if (!gpu.prefersTextures()) chooseTeam(gpu);
  }

  // Teams grow until the GPU is full, or until each thread has little left to do.
  void chooseTeam(const GpuSpec& gpu) {
    constexpr int64_t kThreadsToFill = 1024;  // All that the smallest multiprocessors hold.
    constexpr int64_t kSectorElements = 8;
    const int64_t steps = typicalValue(length) / lanes, count = std::max<int64_t>(typicalValue(rows), 1);
    const int64_t toFill = gpu.multiprocessors * kThreadsToFill / count;
    if (isRowContiguous) {
      const int64_t wanted =
          std::max({int64_t{kWarpSize}, steps * lanes / kMostKeptElements, std::min(toFill, steps / 2)});
      team = std::min(powerOfTwoAtLeast(std::min(wanted, steps)), kThreads);
    } else {
      team = std::min(powerOfTwoAtLeast(std::min(toFill, steps / 4)),
                      kThreads / std::min(kSectorElements, powerOfTwoAtLeast(count)));
    }
    rowsPerBlock = std::max(std::min(kThreads / team, powerOfTwoAtLeast(count)), kWarpSize / team);
    // With fewer trips than this, a block is done in about the time of the launches that a split would add.
    constexpr int64_t kTripsThatRepayASplit = 128, kFewestTrips = 8, kBlocksToFill = 4;
    const int64_t blocks = divideUp(count, rowsPerBlock);
    if (blocks < gpu.multiprocessors && steps / team >= kTripsThatRepayASplit)
      parts = std::min(divideUp(kBlocksToFill * gpu.multiprocessors, blocks), steps / team / kFewestTrips);
  }

  int threads() const { return static_cast<int>(team * rowsPerBlock); }
  /// How far apart the numbers of a team's threads lie.
  int64_t memberStride() const { return isRowContiguous ? 1 : rowsPerBlock; }
  Expr trips() const { return ceilDiv(length / lanes, team * parts); }
};

class TeamRow : public Row {
 public:
  /// `origin` is the index of the row's first element. Where it has lanes, each is a row of its own.
  TeamRow(Kernel& kernel, const RowGeometry& geometry, LoopBuilder& code, Expr thread, Exprs origin,
          Expr exists, Expr part = 0)
      : kernel_(kernel),
        at_(geometry),
        code_(code),
        team_{thread, at_.threads(), at_.team, at_.memberStride()},
        exists_(exists),
        part_(part),
        origin_(std::move(origin)),
        lanes_(at_.lanes) {
    for (const Expr position : origin_) lanes_ = std::max(lanes_, position->lanes);
    const std::optional<int64_t> trips = at_.trips().asInt();
    if (at_.length == 0 || !trips || *trips * lanes_ > kMostKeptElements) return;
    for (int64_t trip = 0; trip < *trips; ++trip) kept_.push_back(load(trip));
  }

  Expr length() const override { return at_.length; }

  Expr reduce(Reducer reducer, const std::function<Expr(Expr, Expr)>& term) override {
    const Register partial = code_.declare("partial", identityOf(reducer, typeOf(term)), lanes_);
    forEach([&](const Element& element) {
      const Expr before = code_.read(partial);
      code_.assign(partial,
                   select(element.mask,
                          combine(reducer, before, term(element.value, positionOf(element.index))), before));
    });
    const Expr lanes = code_.read(partial);
    Expr total = at_.lanes == 1 ? lanes : extract(lanes, 0);
    for (int lane = 1; lane < at_.lanes; ++lane) total = combine(reducer, total, extract(lanes, lane));
    return team_.combineAll(code_, kernel_.target, reducer, total);
  }

  void update(std::function<Expr(Expr)> change) override {
    for (Element& element : kept_) element.value = code_.let("updated", change(element.value));
    changes_.push_back(std::move(change));
  }

  void storeEach(const std::function<Expr(Expr)>& result) override {
    forEach([&](const Element& element) {
      kernel_.ports.store(code_, element.index, result(element.value), element.mask);
    });
  }

  void storeOnce(const Exprs& results) override {
    code_.when(eq(team_.member(), 0) && eq(part_, 0), [&] {
      if (kernel_.node.is("moments"))
        return kernel_.ports.storeMoments(code_, origin_, results[0], results[1], exists_);
      kernel_.ports.store(code_, origin_, results[0], exists_);
    });
  }

 protected:
  DType typeOf(const std::function<Expr(Expr, Expr)>& term) const {
    return term(makeVar("x", computeType(kernel_.node.inputs[0]->dtype())), makeVar("at", DType::Index))
        ->dtype;
  }

  Kernel& kernel_;
  const RowGeometry& at_;
  LoopBuilder& code_;
  Team team_;
  Expr exists_, part_;

 private:
  struct Element {
    Exprs index;
    Expr mask, value;
  };

  Expr positionOf(const Exprs& index) const {
    const Ints& axes = kernel_.node.get<Ints>("axes");
    return flatten(permuted(index, axes), permuted(at_.shape, axes));
  }

  Element load(Expr trip) {
    const Expr step = (trip * at_.parts + part_) * at_.team + team_.member();
    Shape extents = at_.shape;
    if (at_.lanes > 1) extents[at_.laneAxis] = extents[at_.laneAxis] / at_.lanes;
    Element element{origin_, exists_ && step < at_.length / at_.lanes};
    place(element.index, at_.reduced, step, extents);
    if (at_.lanes > 1)
      element.index[at_.laneAxis] = element.index[at_.laneAxis] * at_.lanes + laneIndex(at_.lanes);
    element.value = kernel_.ports.load(code_, 0, element.index, element.mask);
    for (const auto& change : changes_) element.value = change(element.value);
    return element;
  }

  void forEach(const std::function<void(const Element&)>& visit) {
    constexpr int kLoadsInFlight = 8;
    std::ranges::for_each(kept_, visit);
    if (kept_.empty()) code_.loop("trip", at_.trips(), [&](Expr trip) { visit(load(trip)); }, kLoadsInFlight);
  }

  Exprs origin_;
  int lanes_;
  std::vector<Element> kept_;
  std::vector<std::function<Expr(Expr)>> changes_;
};

/// One block's part of a row, in one stage. Earlier stages have left their reductions in `partials`. This one
/// adds the next, or if there is none, stores the results.
class SplitRow : public TeamRow {
 public:
  SplitRow(TeamRow part, Expr number, std::vector<Buffer>& partials)
      : TeamRow(std::move(part)), first_(number * at_.parts), partials_(partials), known_(partials.size()) {}

  bool hasAllReductions() const { return asked_ <= known_; }

  Expr reduce(Reducer reducer, const std::function<Expr(Expr, Expr)>& term) override {
    const size_t number = asked_++;
    if (number < known_) return combineParts(reducer, partials_[number]);
    if (number == known_) {
      partials_.push_back(kernel_.workspace("partials", typeOf(term), at_.rows * at_.parts));
      code_.store(partials_.back(), first_ + part_, TeamRow::reduce(reducer, term),
                  exists_ && eq(team_.member(), 0));
    }
    return identityOf(reducer, typeOf(term));  // Nothing that is stored depends on it.
  }
  void storeEach(const std::function<Expr(Expr)>& result) override {
    if (hasAllReductions()) TeamRow::storeEach(result);
  }
  void storeOnce(const Exprs& results) override {
    if (hasAllReductions()) TeamRow::storeOnce(results);
  }

 private:
  Expr combineParts(Reducer reducer, const Buffer& partials) {
    const Register total = code_.declare("total", identityOf(reducer, partials->dtype));
    code_.loop("trip", divideUp(at_.parts, at_.team), [&](Expr trip) {
      const Expr part = trip * at_.team + team_.member(), exists = exists_ && part < at_.parts;
      const Expr value = code_.load(partials, first_ + part, exists), before = code_.read(total);
      code_.assign(total, select(exists, combine(reducer, before, value), before));
    });
    return team_.combineAll(code_, kernel_.target, reducer, code_.read(total));
  }

  Expr first_;
  std::vector<Buffer>& partials_;
  size_t known_, asked_ = 0;
};

void scheduleLoneThreads(Kernel& kernel, const RowGeometry& geometry) {
  TensorType rows = kernel.node.inputs[0]->type;
  for (const int64_t axis : geometry.reduced) rows.shape[axis] = 1;
  mapOver(kernel, "rows", rows, !geometry.isRowContiguous,
          [&](LoopBuilder& code, const Exprs& origin, Expr exists) {
            TeamRow row(kernel, geometry, code, 0, origin, exists);
            kernel.node.op->row(kernel.node, row);
          });
}

void scheduleTeams(Kernel& kernel, const RowGeometry& at) {
  const Expr blocks = ceilDiv(at.rows, at.rowsPerBlock) * at.parts;
  std::vector<Buffer> partials;
  for (bool isDone = false; !isDone;) {
    kernel.stage("rows", blocks, at.threads(), [&](LoopBuilder& code, Expr block, Expr thread) {
      const Expr number = block / at.parts * at.rowsPerBlock +
                          (at.isRowContiguous ? thread / at.team : thread % at.rowsPerBlock);
      Exprs origin(at.shape.size(), 0);
      place(origin, at.kept, number, at.shape);
      TeamRow whole(kernel, at, code, thread, origin, number < at.rows, block % at.parts);
      SplitRow split(whole, number, partials);
      kernel.node.op->row(kernel.node, at.parts == 1 ? whole : split);
      isDone = split.hasAllReductions();
    });
  }
}

}  // namespace

void scheduleRows(Kernel& kernel) {
  const RowGeometry geometry(kernel.node, kernel.target.gpu);
  kernel.target.gpu.prefersTextures() ? scheduleLoneThreads(kernel, geometry)
                                      : scheduleTeams(kernel, geometry);
}

}  // namespace kiln::gpu
