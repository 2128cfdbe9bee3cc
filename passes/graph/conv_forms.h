// Other ways to write a conv with a constant weight.
#pragma once

#include "lib/graph/builder.h"
#include "lib/kernel/kernel.h"

namespace kiln {

/// Adds nodes that compute the conv, or returns no value if the conv cannot take this form. Zero taps may
/// join places, but never two of the model's channels: a norm keeps a NaN within its own, and gets no guard.
using ConvRewrite = Val (*)(GraphBuilder&, const Node& conv);

struct CandidateForm {
  ConvRewrite rewrite;
  /// Whether its estimate and the conv's err alike, so that a small gain can be trusted.
  bool isPricedClosely = false;
};

std::vector<CandidateForm> convFormsFor(const DeviceTraits& traits);

}  // namespace kiln
