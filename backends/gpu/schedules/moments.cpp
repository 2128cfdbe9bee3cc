#include "backends/gpu/schedules/moments.h"

#include <algorithm>
#include <bit>

#include "backends/gpu/intrinsics.h"
#include "backends/gpu/schedules/costs.h"
#include "backends/gpu/schedules/schedules.h"

namespace kiln::gpu {
namespace {

// A part's count, mean and squares, and a fourth word, so that one instruction moves them.
constexpr int kFields = 4;

Expr positionsOf(const Shape& shape) { return product({shape.begin() + 2, shape.end()}); }

/// Moments on their own. A thread keeps its part in registers, and so reads the tensor once.
class ChannelMoments : public Implementation {
 public:
  explicit ChannelMoments(std::string name) : Implementation(std::move(name), "moments") {}

  std::string refusal(const Node& node, const Target&) const override {
    const Shape& shape = node.inputs[0]->shape();
    const bool byChannel = shape.size() > 2 &&
                           node.output()->shape() == joined({shape[0], shape[1]}, Shape(shape.size() - 2, 1));
    if (!byChannel) return "the moments are not those of each channel";
    return node.output()->dtype() == DType::F32 ? "" : "it takes only f32, f16 and bf16";
  }
  std::vector<Config> configs(const Node&, const Target&) const override { return {{}}; }
  double seconds(const Node& node, const Config&, const Target& target) const override {
    return streamSeconds(trafficOf(node, target), target);
  }
  Prologue prologue(const Node&, int) const override { return Prologue::Elementwise; }

  void schedule(Kernel& kernel) const override {
    // Up to here, one launch that reads each row twice is no slower than two launches.
    constexpr int64_t kShortRow = 2048;
    constexpr int64_t kPartSize = 32;
    const TensorType& type = kernel.node.inputs[0]->type;
    const Expr positions = positionsOf(type.shape), parts = ceilDiv(positions, kPartSize);
    if (typicalValue(positions) <= kShortRow) return scheduleRows(kernel);

    const MomentGatherer moments(kernel, parts);
    const bool isChannelsLast = innermostAxis(type) == 1;
    const TensorType domain{DType::F32,
                            {type.shape[0], type.shape[1], parts},
                            isChannelsLast ? Layout::channelsLast(3) : Layout{}};
    mapOver(kernel, "parts", domain, isChannelsLast, [&](LoopBuilder& code, const Exprs& at, Expr exists) {
      std::vector<Stored> values;
      for (int64_t i = 0; i < kPartSize; ++i) {
        // Parts are interleaved, so that neighbouring threads read neighbouring elements.
        const Expr position = i * parts + at[2], mask = exists && position < positions;
        const Exprs index =
            joined({at[0], at[1]}, unflatten(position, {type.shape.begin() + 2, type.shape.end()}));
        values.push_back({kernel.ports.load(code, 0, index, mask), mask});
      }
      moments.add(code, {0, 1, 1}, values, at[0], at[2], at[1], exists);
    });
    moments.finish();
  }
};

}  // namespace

MomentGatherer::MomentGatherer(Kernel& kernel, Expr parts)
    : kernel_(kernel),
      shape_(kernel.ports.moments()->inputs[0]->shape()),
      parts_(parts),
      sums_(kernel.workspace("moments", DType::F32, shape_[0] * shape_[1] * parts * kFields)) {}

Expr MomentGatherer::offsetOf(Expr sample, Expr channel, Expr part) const {
  return flatten({sample, channel, part}, {shape_[0], shape_[1], parts_}) * kFields + laneIndex(kFields);
}

void MomentGatherer::add(LoopBuilder& code, const Team& team, const std::vector<Stored>& values, Expr sample,
                         Expr part, Expr channel, Expr exists) const {
  const Expr zero = constant(DType::F32, 0);
  for (int lane = 0; lane < channel->lanes; ++lane) {
    const auto total = [&](const std::function<Expr(Expr)>& term) {
      Expr sum = zero;
      for (const auto& [value, mask] : values)
        sum = sum + select(extract(mask, lane), term(extract(value, lane)), zero);
      return team.combineAll(code, kernel_.target, Reducer::Sum, sum);
    };
    const Expr count = total([](Expr) { return constant(DType::F32, 1); });
    const Expr mean = code.let("mean", total([](Expr x) { return x; }) / max(count, 1));
    const Expr squares = total([&](Expr x) { return (x - mean) * (x - mean); });
    code.store(sums_, offsetOf(sample, extract(channel, lane), part), pack({count, mean, squares, zero}),
               extract(exists, lane) && eq(team.member(), 0));
  }
}

void MomentGatherer::finish() const {
  constexpr int kLoadsInFlight = 4;
  const auto wanted = static_cast<int>(
      std::bit_ceil<uint64_t>(std::min<int64_t>(typicalValue(parts_) / kLoadsInFlight, INT16_MAX)));
  const int threads = std::clamp(wanted, kWarpSize, kernel_.target.gpu.maxThreadsPerBlock);
  kernel_.stage("moments", shape_[0] * shape_[1], threads, [&](LoopBuilder& code, Expr block, Expr thread) {
    const Expr sample = block / shape_[1], channel = block % shape_[1];
    const auto average = [&](const std::function<Expr(Expr count, Expr mean, Expr squares)>& term) {
      const Register sum = code.declare("sum", constant(DType::F32, 0));
      const auto addPart = [&](Expr trip) {
        const Expr part = trip * threads + thread;
        const Expr fields = code.load(sums_, offsetOf(sample, channel, part), part < parts_);
        code.assign(sum, code.read(sum) + term(extract(fields, 0), extract(fields, 1), extract(fields, 2)));
      };
      code.loop("trip", ceilDiv(parts_, threads), addPart, kLoadsInFlight);
      const Expr total =
          Team{thread, threads, threads}.combineAll(code, kernel_.target, Reducer::Sum, code.read(sum));
      return code.let("average", total / cast(DType::F32, positionsOf(shape_)));
    };
    const Expr center = average([](Expr count, Expr mean, Expr) { return count * mean; });
    const Expr variance = average([&](Expr count, Expr mean, Expr squares) {
      return squares + count * (mean - center) * (mean - center);
    });
    kernel_.ports.storeMoments(code, joined({sample, channel}, Exprs(shape_.size() - 2, 0)), center, variance,
                               eq(thread, 0));
  });
}

std::unique_ptr<Implementation> channelMoments(std::string name) {
  return std::make_unique<ChannelMoments>(std::move(name));
}

}  // namespace kiln::gpu
