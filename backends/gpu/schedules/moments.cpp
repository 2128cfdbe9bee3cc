#include "backends/gpu/schedules/moments.h"

#include <algorithm>
#include <bit>

#include "backends/gpu/schedules/costs.h"
#include "backends/gpu/schedules/schedules.h"
#include "lib/kernel/knobs.h"

namespace kiln::gpu {
namespace {

// A part's count, mean and squares, and a fourth word, so that one instruction moves them.
constexpr int kFields = 4;

Expr positionsOf(const Shape& shape) { return product({shape.begin() + 2, shape.end()}); }

// How many neighbouring channels share their moments: see extend_moments.cpp.
int64_t membersOf(const Node& moments) {
  return moments.attrs.contains("members") ? moments.integer("members") : 1;
}

void storePart(LoopBuilder& code, const Buffer& parts, Expr place, const Part& part, Expr mask) {
  code.store(parts, place * kFields + laneIndex(kFields),
             pack({part.count, part.mean, part.squares, constant(DType::F32, 0)}), mask);
}

Part loadPart(LoopBuilder& code, const Buffer& parts, Expr place, Expr mask) {
  const Expr fields = code.load(parts, place * kFields + laneIndex(kFields), mask);
  return {extract(fields, 0), extract(fields, 1), extract(fields, 2)};
}

Expr squaresAround(Expr center, const Part& part) {
  return part.squares + part.count * (part.mean - center) * (part.mean - center);
}

/// A stage in which each block joins one of `shares` of a row's parts. Every thread is told the result.
void joinRows(Kernel& kernel, const std::string& stage, const Buffer& parts, Expr rows, Expr length,
              int64_t shares,
              const std::function<void(LoopBuilder&, Expr block, const Part&, const Team&)>& keep) {
  constexpr int kLoadsInFlight = 4;
  const auto wanted = static_cast<int>(
      std::bit_ceil<uint64_t>(std::min<int64_t>(typicalValue(length) / shares / kLoadsInFlight, INT16_MAX)));
  const int threads = std::clamp(wanted, kWarpSize, kernel.target.gpu.maxThreadsPerBlock);
  kernel.stage(stage, rows * shares, threads, [&](LoopBuilder& code, Expr block, Expr thread) {
    const Team team{thread, threads, threads};
    const auto total = [&](const std::function<Expr(const Part&)>& term, int lanes) {
      const Register sum = code.declare("sum", constant(DType::F32, 0), lanes);
      const auto addPart = [&](Expr trip) {
        const Expr part = (trip * shares + block % shares) * threads + thread;
        code.assign(
            sum, code.read(sum) + term(loadPart(code, parts, block / shares * length + part, part < length)));
      };
      code.loop("trip", ceilDiv(length, shares * threads), addPart, kLoadsInFlight);
      const Expr own = code.read(sum);
      Exprs totals;
      for (int lane = 0; lane < lanes; ++lane)
        totals.push_back(team.combineAll(code, kernel.target, Reducer::Sum, extract(own, lane)));
      return totals;
    };
    const Expr pivot = loadPart(code, parts, block / shares * length, length > 0).mean;
    const Exprs sums =
        total([&](const Part& part) { return pack({part.count, part.count * (part.mean - pivot)}); }, 2);
    const Expr center = code.let("center", pivot + sums[1] / max(sums[0], 1));
    const Expr squares = total([&](const Part& part) { return squaresAround(center, part); }, 1)[0];
    keep(code, block, {sums[0], center, squares}, team);
  });
  kernel.stages.back().followsRounds = true;
}

/// The blocks among which each row of parts is best shared out, at the price of one more launch.
int64_t sharesOf(int64_t rows, int64_t length, const Target& target) {
  constexpr int64_t kBlocksToFill = 2;
  const auto rowBytes = static_cast<double>(length * kFields * sizeof(float));
  // The further launch has its own waits for memory.
  const double aloneSeconds = meanOverCards(
      target, [&](const GpuCard& card) { return rowBytes / kCacheBytesPerClock / card.clocksPerSecond; });
  const bool pays = aloneSeconds > 2 * kLaunchSeconds || static_cast<double>(rows) * rowBytes > kManyBytes;
  return pays && rows < target.gpu.multiprocessors
             ? divideUp(kBlocksToFill * target.gpu.multiprocessors, std::max<int64_t>(rows, 1))
             : 1;
}

/// Moments on their own. A thread keeps its part in registers, and so reads the tensor once.
class ChannelMoments : public Implementation {
 public:
  explicit ChannelMoments(std::string name) : Implementation(std::move(name), "moments") {}

  std::string refusal(const Node& node, const Target&) const override {
    if (!summarizesChannels(node)) return "the moments are not those of each channel";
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
    if (typicalValue(positions) <= kShortRow && membersOf(kernel.node) == 1) return scheduleRows(kernel);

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

// Sums are of the distances from the first value, which keeps them small, and exact for equal values.
std::vector<Part> Part::of(LoopBuilder& code, const Target& target, const Team& team,
                           const std::vector<Stored>& values) {
  const Expr zero = constant(DType::F32, 0);
  const auto total = [&](Expr own) { return team.combineAll(code, target, Reducer::Sum, own); };
  Substitution counts;
  std::vector<Part> parts;
  for (int lane = 0; lane < values[0].value->lanes; ++lane) {
    const Expr first = select(extract(values[0].mask, lane), extract(values[0].value, lane), zero);
    const Expr pivot = code.let("pivot", team.broadcast(code, target, first));
    Expr ownCount = zero, sum = zero, squares = zero;
    for (const auto& [value, mask] : values) {
      const Expr distance = select(extract(mask, lane), extract(value, lane) - pivot, zero);
      ownCount = ownCount + select(extract(mask, lane), constant(DType::F32, 1), zero);
      sum = sum + distance;
      squares = fma(distance, distance, squares);
    }
    if (!counts.contains(ownCount)) counts[ownCount] = total(ownCount);
    const Expr count = counts.at(ownCount), distances = total(sum);
    const Expr shift = code.let("shift", distances * (1 / max(count, 1)));
    parts.push_back({count, pivot + shift, max(zero, total(squares) - distances * shift)});
  }
  return parts;
}

Part Part::joined(LoopBuilder& code, const std::vector<Part>& parts) {
  const auto total = [&](const std::function<Expr(const Part&)>& term) {
    Expr sum = constant(DType::F32, 0);
    for (const Part& part : parts) sum = sum + term(part);
    return code.let("total", sum);
  };
  const Expr count = total([](const Part& part) { return part.count; });
  const Expr pivot = select(parts[0].count > 0, parts[0].mean, parts.back().mean);
  const Expr distances = total([&](const Part& part) { return part.count * (part.mean - pivot); });
  const Expr mean = code.let("mean", pivot + distances / max(count, 1));
  return {count, mean, total([&](const Part& part) { return squaresAround(mean, part); })};
}

PartsOfBlock::PartsOfBlock(LoopBuilder& code, int64_t members, int64_t places)
    : code_(code),
      members_(members),
      places_(places),
      parts_(code.allocate("parts", DType::F32, Scope::Shared, members * places * kFields)) {}

void PartsOfBlock::put(Expr member, Expr place, const Part& part, Expr mask) const {
  storePart(code_, parts_, member * places_ + place, part, mask);
}

void PartsOfBlock::join(Expr thread, int64_t threads,
                        const std::function<void(Expr, const Part&)>& keep) const {
  code_.barrier();
  for (int64_t first = 0; first < places_; first += threads) {
    code_.when(first + thread < places_, [&] {
      std::vector<Part> parts;
      for (int64_t member = 0; member < members_; ++member)
        parts.push_back(loadPart(code_, parts_, member * places_ + first + thread, true));
      keep(first + thread, Part::joined(code_, parts));
    });
  }
}

MomentGatherer::MomentGatherer(Kernel& kernel, Expr parts)
    : kernel_(kernel),
      shape_(kernel.ports.moments()->inputs[0]->shape()),
      parts_(parts),
      sums_(kernel.workspace("moments", DType::F32, shape_[0] * shape_[1] * parts * kFields)) {}

void MomentGatherer::add(LoopBuilder& code, const Team& team, const std::vector<Stored>& values, Expr sample,
                         Expr part, Expr channel, Expr exists) const {
  const std::vector<Part> measured = Part::of(code, kernel_.target, team, values);
  for (int lane = 0; lane < channel->lanes; ++lane)
    add(code, measured[lane], sample, part, extract(channel, lane),
        extract(exists, lane) && eq(team.member(), 0));
}

void MomentGatherer::add(LoopBuilder& code, const Part& measured, Expr sample, Expr part, Expr channel,
                         Expr exists) const {
  storePart(code, sums_, flatten({sample, channel, part}, {shape_[0], shape_[1], parts_}), measured, exists);
}

// The parts of a group of channels lie side by side, and so make one row.
void MomentGatherer::finish() const {
  const int64_t members = membersOf(*kernel_.ports.moments());
  const Expr rows = shape_[0] * (shape_[1] / members), length = parts_ * members;
  const int64_t shares = sharesOf(typicalValue(rows), typicalValue(length), kernel_.target);
  const Buffer last = shares > 1 ? kernel_.workspace("shares", DType::F32, rows * shares * kFields) : sums_;
  if (shares > 1) {
    joinRows(kernel_, "shares", sums_, rows, length, shares,
             [&](LoopBuilder& code, Expr block, const Part& share, const Team& team) {
               storePart(code, last, block, share, eq(team.member(), 0));
             });
  }
  joinRows(
      kernel_, "moments", last, rows, shares > 1 ? shares : length, 1,
      [&](LoopBuilder& code, Expr row, const Part& whole, const Team& team) {
        for (int64_t first = 0; first < members; first += team.size) {
          const Expr member = first + team.member(), channel = row * members + min(member, members - 1);
          const Exprs index = joined(unflatten(channel, {shape_[0], shape_[1]}), Exprs(shape_.size() - 2, 0));
          kernel_.ports.storeMoments(code, index, whole.mean, whole.squares / whole.count, member < members);
        }
      });
}

std::unique_ptr<Implementation> channelMoments(std::string name) {
  return std::make_unique<ChannelMoments>(std::move(name));
}

}  // namespace kiln::gpu
