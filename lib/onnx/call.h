// An ONNX node as the function that imports it sees it. It notes what is read, since an attribute or an input
// that nothing read would silently change the node's meaning.
#pragma once

#include "lib/onnx/scope.h"
#include "lib/support/error.h"

namespace kiln::frontend {

class Call {
 public:
  Call(Scope& scope, const SourceNode& node, int64_t opset, Items inputs);

  // ---- Inputs and outputs.

  int inputCount() const { return static_cast<int>(inputs_.size()); }
  int outputCount() const { return static_cast<int>(node_.outputs.size()); }
  bool wants(int output) const { return output < outputCount() && !node_.outputs[output].empty(); }

  Item item(int index);
  bool has(int index) { return item(index).present(); }
  Val input(int index);
  Val input(int index, int rank) { return inputOfRank(index, rank, rank); }
  Val inputOfRank(int index, int least, int most = INT32_MAX);
  /// Undefined if it is omitted.
  Val optional(int index) { return has(index) ? input(index) : Val(); }
  /// A one-element input, as rank 0.
  Val scalar(int index);
  /// At least one.
  Vals inputs();
  /// One of a length that is known now.
  Vals sequence(int index);
  /// One of any length, all of whose elements can be read.
  Item anySequence(int index);

  // ---- What is known of values.

  std::optional<Tensor> known(Val x) const;
  /// `x` evaluated now, if it is a constant. For small tensors.
  Val folded(Val x) const;
  /// The elements of a value that decides a rank or an axis. Asks for `--const` if it is no constant.
  Ints constantInts(Val x, std::string_view what) const;
  /// The elements of a list of integers. Those known only at run time become symbols.
  Exprs integersIn(Val x) const;
  /// The same for sizes, which must not be negative.
  Exprs countsIn(Val x) const;
  Expr countIn(Val x) const;
  [[noreturn]] void needConstant(Val x, std::string_view what) const {
    needConstant(scope.region(), x, what);
  }
  [[noreturn]] static void needConstant(const Region& region, Val x, std::string_view what);

  // ---- Attributes. One with no fallback is required.

  bool has(std::string_view name) const { return attributes_.contains(name); }
  int64_t integer(std::string_view name, std::optional<int64_t> fallback = {});
  /// An integer in 1..kMaxSize.
  int64_t positive(std::string_view name, std::optional<int64_t> fallback = {});
  bool flag(std::string_view name, bool fallback = false) { return integer(name, fallback ? 1 : 0) != 0; }
  double real(std::string_view name, std::optional<double> fallback = {});
  std::string text(std::string_view name, std::optional<std::string> fallback = {});
  /// One of `choices`, by default the first.
  std::string choice(std::string_view name, const Names& choices);
  Ints ints(std::string_view name, std::optional<Ints> fallback = {});
  /// `count` integers in least..kMaxSize, by default all `least`.
  Ints intsFrom(std::string_view name, size_t count, int64_t least);
  Reals reals(std::string_view name, std::optional<Reals> fallback = {});
  Names texts(std::string_view name, std::optional<Names> fallback = {});
  Tensor tensor(std::string_view name);
  const SourceGraph& graph(std::string_view name);
  /// An element type. 0 means the fallback too.
  DType dtype(std::string_view name, std::optional<DType> fallback = {});
  /// The "axis" attribute, counted from the front.
  int64_t axis(int rank, std::optional<int64_t> fallback = {});
  /// A list that early opsets give as an attribute, and those from `since` as a constant input.
  std::optional<Ints> movedInts(std::string_view name, int index, int64_t since);
  /// For an attribute that cannot change the result.
  void ignore(std::string_view name) { attributesRead_.emplace(name); }

  void checkEverythingWasRead() const;

  Scope& scope;
  GraphBuilder& g;
  const int64_t opset;

 private:
  template <typename T>
  T get(std::string_view name, std::optional<T> fallback, std::string_view kind);
  Exprs sizesIn(Val x, bool counts) const;

  const SourceNode& node_;
  Items inputs_;
  std::vector<bool> inputsRead_;
  Attributes attributes_;
  std::set<std::string, std::less<>> attributesRead_;
};

/// An axis that may count from the end, counted from the front.
int64_t normalizedAxis(int64_t axis, int64_t rank);
/// The same for each. Refuses an axis that is listed twice.
Ints normalizedAxes(Ints axes, int64_t rank);

}  // namespace kiln::frontend
