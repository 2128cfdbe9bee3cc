#include "backends/gpu/schedules/stager.h"

#include <numeric>

#include "backends/gpu/intrinsics.h"
#include "backends/gpu/codegen/scalarize.h"

namespace kiln::gpu {

Stager::Stager(LoopBuilder& code, Expr thread, const GemmTiling& tiling, const Target& target, Source source)
    : code_(code),
      tiling_(tiling),
      source_(std::move(source)),
      lanes_(static_cast<int>(std::gcd(source_.operand.run, tiling.arithmetic.chunk()))),
      pitch_(source_.isA ? tiling.pitchA() : tiling.pitchB()),
      sliceSize_((source_.isA ? tiling.tileM : tiling.tileK) * pitch_),
      buffer_(
          code.allocate(source_.name, tiling.arithmetic.staged, Scope::Shared, tiling.stages * sliceSize_)) {
  const int64_t outer = source_.isA ? tiling.tileM : tiling.tileN;
  const bool alongK = source_.operand.runsAlongK;
  pieces_ = dealPieces(thread, alongK ? outer : tiling.tileK, (alongK ? tiling.tileK : outer) / lanes_);
  const Expr anyK = makeCounter("step", source_.depth + 1) * tiling.tileK;
  isAsync_ =
      target.gpu.hasAsyncCopies() && alongK == source_.isA && asPlainCopy(pieces_[0], anyK, true).has_value();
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
    } else if (piecesPerLine == 4) {
      // Eight threads store together. Two rows of four pieces cover all banks if they lie four rows apart.
      line = thread / 32 * 8 + thread / 4 % 2 * 4 + thread / 8 % 4 + first / 4;
    }
    const Expr along = place * lanes_, exists = thread + first < lines * piecesPerLine;
    pieces.push_back(source_.operand.runsAlongK ? Piece{line, along, exists} : Piece{along, line, exists});
  }
  return pieces;
}

Slice Stager::slice(Expr step) const { return {buffer_, step % tiling_.stages * sliceSize_, pitch_}; }

Expr Stager::load(const Piece& piece, Expr firstK, Expr isNeeded) {
  const Expr outer = source_.firstOuter + piece.outer, k = firstK + piece.k;
  const Expr mask = isNeeded && piece.exists && k < source_.depth &&
                    (source_.operand.isPadded || outer < source_.outerExtent);
  const Expr value = source_.operand.load(code_, source_.batch, outer, k, laneIndex(lanes_), mask);
  const bool wasWidened = value->op == Op::Cast && value->args[0]->dtype == buffer_->dtype;
  return wasWidened ? value->args[0] : cast(buffer_->dtype, value);
}

std::optional<Access> Stager::asPlainCopy(const Piece& piece, Expr firstK, Expr isNeeded) {
  Expr value;
  const Block emitted = code_.collect([&] { value = load(piece, firstK, isNeeded); });
  const auto* only = emitted.size() == 1 ? std::get_if<stmt::Load>(&emitted[0]) : nullptr;
  const Arithmetic& arithmetic = tiling_.arithmetic;
  if (only == nullptr || lanesPerInstruction(only->from) != arithmetic.chunk() * arithmetic.depth())
    return std::nullopt;
  return value == arithmetic.joined(only->var, value) ? std::optional(only->from) : std::nullopt;
}

void Stager::fetch(Expr step, Expr firstK, Expr isNeeded) {
  if (isNeeded == false) return;
  const Slice to = slice(step);
  for (const Piece& piece : pieces_) {
    const bool alongK = source_.operand.runsAlongK;
    const Expr outer = piece.outer + (alongK ? 0 : laneIndex(lanes_)),
               k = piece.k + (alongK ? laneIndex(lanes_) : 0);
    const Expr offset = source_.isA ? to.at(outer, k) : to.at(k, outer);
    if (const std::optional<Access> from = isAsync_ ? asPlainCopy(piece, firstK, isNeeded) : std::nullopt) {
      code_.when(piece.exists, [&] { copyAsync(code_, LoopBuilder::access(buffer_, offset), *from); });
    } else {
      pending_.push_back({offset, load(piece, firstK, isNeeded), piece.exists});
    }
  }
}

void Stager::land() {
  for (const auto& [offset, value, exists] : pending_) code_.store(buffer_, offset, value, exists);
  pending_.clear();
}

}  // namespace kiln::gpu
