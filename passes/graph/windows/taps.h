// How one axis of a scan is resampled, as tables for the op `resample`.
#pragma once

#include <functional>

#include "lib/graph/builder.h"
#include "passes/graph/windows/scan_options.h"

namespace kiln {

/// Result i lies at (i + 0.5) * from / to - 0.5 in the source, whose edges are repeated. The host can tell
/// which sources a result reads, so that a volume can be resampled part by part.
class Taps {
 public:
  /// Where `isThick`, each result takes the nearest source, whatever the order.
  Taps(GraphBuilder& g, Expr from, Expr to, Expr isThick, const Resampling& resampling);

  /// The source that a tap of a result reads.
  Expr sourceOf(Expr result, Expr tap) const;
  /// How many results read only sources before `end`.
  Expr countWithin(Expr end) const;

  /// The `count` results from `begin` on. `x` holds the sources from `offset` on along `axis`, as far as
  /// those results read. `inScope` brings a table into the graph that holds `x`.
  Val apply(Val x, int64_t axis, Expr offset, Expr begin, Expr count,
            const std::function<Val(Val)>& inScope) const;

  Val first;    ///< I32 [to]
  Val weights;  ///< F32 [taps, to]

 private:
  Expr from_, to_;
  Expr reach_;  ///< The taps beyond the two around a result's position, on each side.
};

}  // namespace kiln
