// A graph that the importer is building: the model's own, or the body of a branch or a loop.
#pragma once

#include "lib/graph/builder.h"
#include "lib/onnx/facts.h"

namespace kiln::frontend {

class Region {
 public:
  explicit Region(Region* outer = nullptr);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  /// `x`, which may belong to a region around this one, as a value of this region. Constants and sizes are
  /// made again here; anything else becomes a parameter.
  Val bring(Val x);
  /// The values of the outer region that the parameters made by `bring` stand for.
  const Vals& captures() const { return captures_; }

  /// `x`, or a value that needs no arithmetic if all its elements are known sizes.
  Val simplified(Val x);
  /// The elements of an integer tensor of static shape. Those known only at run time become symbols, which
  /// are clamped to ±kMaxSize or, if `counts`, must lie in 0..kMaxSize.
  Exprs sizesIn(Val x, bool counts);
  /// The names of the model's inputs that `x` depends on.
  std::vector<std::string> inputsBehind(Val x) const;

  /// The counters of the loops that this region lies in.
  Exprs loopSteps;
  Graph graph;
  GraphBuilder g{graph};
  Facts facts{graph};

 private:
  Val remake(Val constant);

  Region* outer_;
  Vals captures_;
  std::unordered_map<const Value*, Value*> brought_;
  std::map<std::pair<const Value*, bool>, Exprs> sizesRead_;
};

}  // namespace kiln::frontend
