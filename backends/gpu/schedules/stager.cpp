#include "backends/gpu/schedules/stager.h"

#include <algorithm>
#include <numeric>

#include "backends/gpu/codegen/scalarize.h"
#include "backends/gpu/intrinsics.h"

namespace kiln::gpu {

Expr spreadOverBanks(Expr line, int64_t length, int64_t pitch) {
  if (length != 2 && length != 4) return line;
  // After `period` lines, one starts in the same bank again.
  const int64_t together = 8 / length, period = std::max(8 / std::gcd(pitch, 8), together);
  return line / period * period + line % together * (period / together) + line % period / together;
}

Expr PieceMover::staged(Expr value) const {
  const bool wasWidened = value->op == Op::Cast && value->args[0]->dtype == buffer_->dtype;
  if (wasWidened) return value->args[0];
  return narrows_ ? arithmetic_.narrow(value) : cast(buffer_->dtype, value);
}

std::optional<Access> PieceMover::asPlainCopy(const Load& load) const {
  Expr value;
  const Block emitted = code_.collect([&] { value = load(); });
  const auto* only = emitted.size() == 1 ? std::get_if<stmt::Load>(&emitted[0]) : nullptr;
  if (only == nullptr || lanesPerInstruction(only->from) != arithmetic_.chunk() * arithmetic_.depth())
    return std::nullopt;
  // A masked load gives zeros already.
  if (value->op == Op::Select && value == select(only->from.mask, value->args[1], 0)) value = value->args[1];
  return staged(value) == arithmetic_.joined(only->var, value) ? std::optional(only->from) : std::nullopt;
}

void PieceMover::fetch(Expr offset, Expr exists, bool mayCopyAsync, const Load& load) {
  if (const std::optional<Access> from = mayCopyAsync ? asPlainCopy(load) : std::nullopt) {
    code_.when(exists, [&] { copyAsync(code_, LoopBuilder::access(buffer_, offset), *from); });
  } else {
    fetched_.push_back({offset, staged(load()), exists});
  }
}

void PieceMover::storeFetched() {
  for (const auto& [offset, value, exists] : fetched_) code_.store(buffer_, offset, value, exists);
  fetched_.clear();
}

Stager::Stager(LoopBuilder& code, Expr thread, const GemmTiling& tiling, const Target& target, Source source)
    : code_(code),
      tiling_(tiling),
      source_(std::move(source)),
      lanes_(static_cast<int>(std::gcd(source_.operand.run, tiling.arithmetic.chunk()))),
      pitch_(source_.isA ? tiling.pitchA() : tiling.pitchB()),
      sliceSize_((source_.isA ? tiling.tileM : tiling.tileK) * pitch_),
      mover_(
          code, tiling.arithmetic,
          code.allocate(source_.name, tiling.arithmetic.staged, Scope::Shared, tiling.stages * sliceSize_)) {
  const int64_t outer = source_.isA ? tiling.tileM : tiling.tileN;
  const bool alongK = source_.operand.runsAlongK;
  pieces_ = dealPieces(thread, alongK ? outer : tiling.tileK, (alongK ? tiling.tileK : outer) / lanes_);
  const Expr anyK = makeCounter("step", source_.depth + 1) * tiling.tileK;
  isAsync_ = target.gpu.hasAsyncCopies() && alongK == source_.isA &&
             mover_.asPlainCopy([&] { return load(pieces_[0], anyK, true, 0); }).has_value();
}

std::vector<Stager::Piece> Stager::dealPieces(Expr thread, int64_t lines, int64_t piecesPerLine) const {
  const int64_t threads = tiling_.threads();
  std::vector<Piece> pieces;
  for (int64_t first = 0; first < lines * piecesPerLine; first += threads) {
    Expr line = (thread + first) / piecesPerLine, place = (thread + first) % piecesPerLine;
    if (source_.operand.runsAlongK != source_.isA && piecesPerLine > 1 && lanes_ > 1) {
      // Transposing. Two threads read one 32-byte sector, and neighbouring lines land in neighbouring banks.
      line = (thread + first) / 2 % lines;
      place = (thread + first) / 2 / lines * 2 + thread % 2;
    } else if (const int64_t chunk = tiling_.arithmetic.chunk(); lines % 8 == 0) {
      line = spreadOverBanks(line, piecesPerLine * lanes_ / chunk, pitch_ / chunk);
    }
    const Expr along = place * lanes_, exists = thread + first < lines * piecesPerLine;
    pieces.push_back(source_.operand.runsAlongK ? Piece{line, along, exists} : Piece{along, line, exists});
  }
  return pieces;
}

Slice Stager::slice(Expr step) const { return {mover_.buffer(), step % tiling_.stages * sliceSize_, pitch_}; }

Expr Stager::load(const Piece& piece, Expr firstK, Expr isNeeded, Expr further) const {
  const Expr outer = source_.firstOuter + further + piece.outer, k = firstK + piece.k;
  const Expr mask = isNeeded && piece.exists && k < source_.depth &&
                    (source_.operand.isPadded || outer < source_.outerExtent);
  return source_.operand.load(code_, source_.batch, outer, k, laneIndex(lanes_), mask);
}

void Stager::fetch(Expr step, Expr firstK, Expr isNeeded, Expr further) {
  if (isNeeded == false) return;
  const Slice to = slice(step);
  for (const Piece& piece : pieces_) {
    const bool alongK = source_.operand.runsAlongK;
    const Expr outer = piece.outer + (alongK ? 0 : laneIndex(lanes_)),
               k = piece.k + (alongK ? laneIndex(lanes_) : 0);
    const Expr offset = source_.isA ? to.at(outer, k) : to.at(k, outer);
    mover_.fetch(offset, piece.exists, isAsync_, [&] { return load(piece, firstK, isNeeded, further); });
  }
}

}  // namespace kiln::gpu
