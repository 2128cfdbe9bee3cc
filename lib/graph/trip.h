// Writes a loop as a function that builds one trip.
#pragma once

#include <functional>
#include <unordered_map>

#include "lib/graph/builder.h"

namespace kiln {

/// The body of a loop under construction. Carried values keep their shapes.
class Trip {
 public:
  /// Returns the next carried values, and then any values to stack.
  using Body = std::function<Vals(Trip&)>;

  /// `count` trips. Returns the last carried values, and then the stacks.
  static Vals repeat(GraphBuilder& outer, const std::string& name, Expr count, const Vals& carried,
                     const Body& body);
  /// Trips for as long as the first carried value, a Bool scalar, is true.
  static Vals repeatWhile(GraphBuilder& outer, const std::string& name, const Vals& carried,
                          const Body& body);

  /// A value of the graph that holds the loop, as the body sees it.
  Val operator()(Val outer);

 private:
  Graph graph_;
  Vals captures_;
  std::unordered_map<const Value*, Val> twins_;

  Trip(const std::string& name, Expr count, const Vals& initial);
  Vals finish(GraphBuilder& outer, Expr count, bool conditional, const Vals& initial, const Body& body);

 public:
  GraphBuilder g{graph_};
  const Expr number;
  Vals carried;
};

/// For a loop to fill with overlays. The name shows in dumps.
Val zeros(GraphBuilder& g, const std::string& name, DType dtype, Shape shape);

}  // namespace kiln
