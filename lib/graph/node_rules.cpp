#include "lib/graph/node_rules.h"

#include <algorithm>

#include "lib/graph/ops.h"
#include "lib/graph/winograd.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

class Rules {
 public:
  explicit Rules(const Node& node) : node_(node) {}

  void check() const {
    checkCounts();
    checkAxes();
    if (isAmong("transpose slice broadcast pad concat")) checkMovement();
    if (isAmong("gather scatter")) checkIndexing();
    if (node_.attrs.contains("kernel") || isAmong("conv conv_transpose integer_conv pool")) checkWindow();
    if (isAmong("conv conv_transpose integer_conv"))
      require(rank(1) == rank(0), "a weight of its input's rank");
    if (isAmong("matmul integer_matmul attention")) checkProduct();
    if (node_.is("winograd_weight_transform")) checkWeightTransform();
    if (node_.is("dims"))
      require(product(node_.get<Exprs>("shape")) == length<Exprs>("values"), "a value for each element");
    if (!node_.regions.empty()) checkRegions();
  }

 private:
  bool isAmong(std::string_view ops) const {
    const std::string_view name = node_.op->name;
    return fmt::format(" {} ", ops).find(fmt::format(" {} ", name)) != std::string::npos;
  }
  void require(bool holds, std::string_view what) const {
    if (!holds) bug("{} needs {}", node_.op->name, what);
  }
  int rank(size_t input) const { return node_.inputs[input]->rank(); }
  template <typename List>
  int64_t length(std::string_view attribute) const {
    return std::ssize(node_.get<List>(attribute));
  }
  bool haveOneRank(size_t count) const {
    return std::all_of(node_.inputs.begin(), node_.inputs.begin() + count,
                       [&](const Value* input) { return input->rank() == rank(0); });
  }

  size_t fewestOperands() const {
    if (isAmong("constant dims iota guard loop fused")) return 0;
    if (isAmong("select attention suppress dequantize integer_conv integer_matmul")) return 3;
    return isAmong(
               "add sub mul div mod min max eq lt le and or xor shl shr pow pad scatter conv conv_transpose "
               "matmul "
               "packed_conv packed_matmul winograd_conv sparse_product quantize")
               ? 2
               : 1;
  }

  void checkCounts() const {
    const size_t fewest = fewestOperands();
    const bool exactly = node_.op->pattern == Pattern::Elementwise || node_.op->pattern == Pattern::View;
    require(exactly ? node_.inputs.size() == fewest : node_.inputs.size() >= fewest,
            fmt::format("{} operands", fewest));
    const size_t regions = node_.is("if") ? 2 : isAmong("loop fused") ? 1 : 0;
    require(node_.regions.size() == regions, fmt::format("{} regions", regions));
  }

  void checkAxes() const {
    const auto inside = [&](int64_t axis) {
      return axis >= 0 && axis < (node_.inputs.empty() ? length<Exprs>("shape") : rank(0));
    };
    if (node_.attrs.contains("axis")) require(inside(node_.integer("axis")), "an axis that its tensor has");
    if (!node_.attrs.contains("axes")) return;
    const Ints& axes = node_.get<Ints>("axes");
    require(std::ranges::all_of(axes, inside) &&
                std::ranges::adjacent_find(axes, std::greater_equal()) == axes.end(),
            "axes that its input has, in rising order");
  }

  void checkMovement() const {
    constexpr std::string_view kEach = "an entry for each axis of its input";
    if (node_.is("transpose"))
      require(std::ranges::is_permutation(node_.get<Ints>("perm"), firstAxes(rank(0))), kEach);
    if (node_.is("broadcast")) require(length<Exprs>("shape") >= rank(0), kEach);
    if (isAmong("slice pad")) require(length<Exprs>("shape") == rank(0), kEach);
    if (node_.is("slice"))
      require(length<Exprs>("starts") == rank(0) && length<Exprs>("steps") == rank(0), kEach);
    if (node_.is("pad")) require(length<Exprs>("before") == rank(0), kEach);
    if (node_.is("concat")) require(haveOneRank(node_.inputs.size()), "parts of one rank");
  }

  void checkIndexing() const {
    const Ints& from = node_.get<Ints>("from");
    const int64_t firstIndex = node_.is("gather") ? 1 : 2;
    const int64_t walked = node_.is("gather") ? length<Exprs>("shape") : rank(1);
    require(
        std::ssize(from) == rank(0) &&
            std::ranges::all_of(from, [&](int64_t axis) { return axis >= ops::kIndexed && axis < walked; }),
        "a source for each axis of its data");
    require(std::ranges::count(from, ops::kIndexed) == std::ssize(node_.inputs) - firstIndex,
            "an index tensor for each indexed axis");
    for (size_t i = firstIndex; i < node_.inputs.size(); ++i)
      require(rank(i) <= walked, "indices that broadcast");
  }

  void checkWindow() const {
    require(!node_.inputs.empty(), "no window");
    const int64_t axes = node_.is("pool") ? rank(0) : rank(0) - 2;
    for (const char* name : {"kernel", "strides", "dilations"}) {
      require(length<Ints>(name) == axes &&
                  std::ranges::all_of(node_.get<Ints>(name), [](int64_t each) { return each >= 1; }),
              fmt::format("positive {} for each axis of its window", name));
    }
    require(length<Exprs>("pads") == axes && length<Exprs>("size") == axes,
            "pads and a size for each axis of its window");
    require(node_.is("pool") || node_.integer("groups") >= 1, "a positive number of groups");
  }

  void checkProduct() const {
    require(rank(0) >= 2 && haveOneRank(node_.is("attention") ? 3 : 2),
            "operands of one rank, of at least 2");
  }

  void checkWeightTransform() const {
    const Shape& weight = node_.inputs[0]->shape();
    const Ints& tile = node_.get<Ints>("tile");
    require(isStatic(weight) && std::ssize(tile) == rank(0) - 2 && node_.integer("panel") >= 1,
            "a fixed weight, a panel and a tile for each spatial axis");
    for (size_t axis = 0; axis < tile.size(); ++axis) {
      const int64_t kernel = weight[axis + 2].value();
      require(kernel >= 1 &&
                  (tile[axis] == 1 || (tile[axis] > 1 && tile[axis] <= kMostWinogradPoints + 1 - kernel)),
              "a tile that Winograd has");
    }
  }

  void checkRegions() const {
    const Values& results = node_.regions[0].results;
    for (const Graph& region : node_.regions) {
      require(region.params.size() + (node_.is("if") ? 1 : 0) == node_.inputs.size(),
              "an operand for each parameter of a region");
      require(region.results.size() == results.size(), "regions with equally many results");
    }
    if (node_.is("fused"))
      return require(!node_.regions[0].nodes.empty() && !results.empty(), "a node and a result");
    const int64_t unstacked = node_.is("loop") ? node_.integer("carried") : std::ssize(results);
    require(unstacked >= 0 && unstacked <= std::ssize(results) &&
                (node_.is("if") || unstacked <= std::ssize(node_.inputs)),
            "a result for each carried value");
    int64_t dims = std::ssize(results) - unstacked;
    for (const Value* result : results) dims += result->rank();
    require(length<Exprs>("shapes") == dims, "a size for each axis of each result");
  }

  const Node& node_;
};

}  // namespace

void checkRules(const Node& node) { Rules(node).check(); }

}  // namespace kiln
