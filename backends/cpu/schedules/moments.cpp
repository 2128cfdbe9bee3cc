#include "backends/cpu/schedules/moments.h"

#include "backends/cpu/intrinsics.h"
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/schedules.h"
#include "backends/cpu/schedules/tiling.h"

namespace kiln::cpu {
namespace {

// Sums in flight, to cover the four cycles of an addition.
constexpr int kChains = 4;

}  // namespace

MomentGatherer::MomentGatherer(Kernel& kernel, Expr partsPerSample)
    : kernel_(kernel),
      shape_(kernel.ports.moments()->inputs[0]->shape()),
      lanes_(floatLanes(kernel.target)),
      parts_(partsPerSample),
      vectors_(ceilDiv(shape_[1], lanes_)),
      sums_(kernel.workspace("moments", DType::F32, shape_[0] * vectors_ * parts_ * (kFields * lanes_))) {}

Expr MomentGatherer::offsetOf(Expr sample, Expr vector, Expr part, Field field) const {
  return flatten({sample, vector, part, static_cast<int>(field), laneIndex(lanes_)},
                 {shape_[0], vectors_, parts_, static_cast<int>(kFields), lanes_});
}

void MomentGatherer::add(LoopBuilder& code, Expr sample, Expr part, Expr isFirst, const Piece& piece,
                         Expr begin, Expr end) const {
  code.comment("gather the moments");
  const Expr zero = constant(DType::F32, 0);
  code.loop("vector", begin / lanes_, ceilDiv(min(end, shape_[1]), lanes_), [&](Expr vector) {
    withStretch(code, vector, shape_[1], 1, lanes_, [&](const Stretch& channels) {
      const auto at = [&](Field field) { return offsetOf(sample, vector, part, field); };
      const auto element = [&](const Exprs& where) {
        return kernel_.ports.loadMeasured(code, piece.indexAt(where, channels.indices[0]), channels.masks[0]);
      };
      code.when(isFirst, [&] {
        code.store(sums_, at(kPivot), element(Exprs(piece.extents.size(), 0)));
        for (const Field field : {kCount, kSum, kSquares}) code.store(sums_, at(field), zero);
      });
      const Expr pivot = code.load(sums_, at(kPivot));
      std::vector<Register> sums, squares;
      for (int chain = 0; chain < kChains; ++chain) {
        sums.push_back(code.declare("sum", zero, lanes_));
        squares.push_back(code.declare("squares", zero, lanes_));
      }
      const size_t last = piece.extents.size() - 1;
      code.loops("line", withDim(piece.extents, last, 1), [&](const Exprs& line) {
        const auto take = [&](Expr position, int chain) {
          const Expr distance = element(withDim(line, last, position)) - pivot;
          code.assign(sums[chain], code.read(sums[chain]) + distance);
          code.assign(squares[chain], fma(distance, distance, code.read(squares[chain])));
        };
        const Expr length = piece.extents[last];
        code.loop("step", length / kChains, [&](Expr step) {
          for (int chain = 0; chain < kChains; ++chain) take(step * kChains + chain, chain);
        });
        code.loop("rest", length % kChains, [&](Expr i) { take(length / kChains * kChains + i, 0); });
      });
      const auto increase = [&](Field field, Expr by) {
        code.store(sums_, at(field), code.load(sums_, at(field)) + by);
      };
      const auto totalOf = [&](const std::vector<Register>& chains) {
        Expr total = code.read(chains[0]);
        for (int chain = 1; chain < kChains; ++chain) total = total + code.read(chains[chain]);
        return total;
      };
      increase(kCount, cast(DType::F32, product(piece.extents)));
      increase(kSum, totalOf(sums));
      increase(kSquares, totalOf(squares));
    });
  });
}

void MomentGatherer::finish() const {
  kernel_.stage("moments", shape_[0] * vectors_, 1, [&](LoopBuilder& code, Expr task, Expr) {
    const Expr sample = task / vectors_, vector = task % vectors_;
    using Fields = std::function<Expr(Field)>;
    const auto average = [&](const std::function<Expr(const Fields&)>& term) {
      const Register total = code.declare("total", constant(DType::F64, 0), lanes_);
      code.loop("part", parts_, [&](Expr part) {
        const Expr value = term([&](Field field) {
          return cast(DType::F64, code.load(sums_, offsetOf(sample, vector, part, field)));
        });
        code.assign(total, code.read(total) + value);
      });
      return code.let("average",
                      code.read(total) / cast(DType::F64, product({shape_.begin() + 2, shape_.end()})));
    };
    const Expr mean = average([](const Fields& of) { return fma(of(kCount), of(kPivot), of(kSum)); });
    const Expr variance = average([&](const Fields& of) {
      const Expr shift = of(kPivot) - mean;
      return fma(shift, fma(shift, of(kCount), 2 * of(kSum)), of(kSquares));
    });
    withStretch(code, vector, shape_[1], 1, lanes_, [&](const Stretch& channels) {
      kernel_.ports.storeMoments(code, joined({sample, channels.indices[0]}, Exprs(shape_.size() - 2, 0)),
                                 cast(DType::F32, mean), cast(DType::F32, max(0, variance)),
                                 channels.masks[0]);
    });
  });
}

namespace {

/// For a tensor whose producer does not gather them: one pass, where the generic emitter makes two.
class ChannelMoments : public Implementation {
 public:
  using Implementation::Implementation;

  std::string refusal(const Node& node, const Target&) const override {
    if (node.inputs[0]->rank() < 4 || !summarizesChannels(node))
      return "they are not those of each channel of an image or a volume";
    return refuseUnlessSingle(node);
  }
  std::vector<Config> configs(const Node&, const Target&) const override { return {{}}; }
  double seconds(const Node& node, const Config&, const Target& target) const override {
    return typical(node.inputs[0]->type.byteSize()) / memoryBytesPerCycle(target.cpu) / kCyclesPerSecond;
  }
  Prologue prologue(const Node&, int) const override { return Prologue::Elementwise; }

  void schedule(Kernel& kernel) const override {
    const TensorType& type = kernel.node.inputs[0]->type;
    if (innermostAxis(type) != 1) return emitRows(kernel);
    // A run is read once for each vector of channels, so it should stay in L1.
    const int64_t run =
        std::clamp<int64_t>(kernel.target.cpu.l1Bytes / 4.0 / typical(type.shape[1] * sizeof(float)), 8, 128);
    const Shape positions(type.shape.begin() + 2, type.shape.end());
    const Chunks runs{product(positions), run};
    const Shares parts{ceilDiv(runs.total, run),
                       kernel.parameter("parts", min(ceilDiv(runs.total, 8 * run), kMostMomentParts))};
    const MomentGatherer moments(kernel, parts.count);
    kernel.stage("gather", type.shape[0] * parts.count, 1, [&](LoopBuilder& code, Expr task, Expr) {
      const Expr sample = task / parts.count, part = task % parts.count;
      const Expr first = code.let("first_run", parts.begin(part));
      code.loop("run", parts.end(part) - first, [&](Expr i) {
        const Expr start = code.let("start", runs.begin(first + i));
        const auto indexAt = [&](const Exprs& at, Expr channel) {
          return joined({sample, channel}, unflatten(start + at[0], positions));
        };
        code.loop("ahead", run, [&](Expr ahead) {
          code.loop("line", ceilDiv(type.shape[1], kFloatsPerLine), [&](Expr line) {
            prefetchMoving(code, kernel.ports.loadsBehind(0, indexAt({run + ahead}, line * kFloatsPerLine)),
                           start, Cache::L2);
          });
        });
        moments.add(code, sample, part, eq(i, 0), {{runs.length(first + i)}, indexAt}, 0, type.shape[1]);
      });
    });
    moments.finish();
  }
};

}  // namespace

std::unique_ptr<Implementation> channelMoments(std::string name) {
  return std::make_unique<ChannelMoments>(std::move(name), OpName("moments"));
}

}  // namespace kiln::cpu
