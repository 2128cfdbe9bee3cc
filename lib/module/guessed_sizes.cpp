#include "lib/module/guessed_sizes.h"

#include <algorithm>
#include <set>

#include "lib/support/text.h"

namespace kiln {
namespace {

// Asking a module about shapes takes microseconds, so this bounds the search to a fraction of a second.
constexpr int kMostAttempts = 20'000;
constexpr int kMostChanges = 3;

class Search {
 public:
  Search(const Module& module, const GivenInputs& given, Sizes known)
      : module_(module), given_(given), known_(std::move(known)) {
    const std::vector<PortInfo>& ports = module.info().inputs;
    known_.merge(sizesShownBy(ports, given));
    for (size_t i = 0; i < ports.size(); ++i) {
      for (const DimInfo& dim : ports[i].dims) {
        if (!given[i] && !dim.name.empty() && !known_.contains(dim.name))
          guesses_.emplace(dim.name, dim.typical);
      }
    }
  }

  /// Changes as few of the typical sizes as it can, and none if that does not help.
  Sizes run() {
    for (const bool allowsOne :
         {false, true}) {  // A size of 1 broadcasts, so it often passes without being meant.
      attempts_ = 0;
      for (int changes = 0; changes <= kMostChanges; ++changes) {
        if (change(guesses_.begin(), changes, allowsOne)) return guesses_;
      }
    }
    return guesses_;
  }

 private:
  Sizes allSizes() const {
    Sizes all = known_;
    all.insert(guesses_.begin(), guesses_.end());
    return all;
  }

  bool isAccepted() {
    ++attempts_;
    const std::vector<PortInfo>& ports = module_.info().inputs;
    const Sizes sizes = allSizes();
    std::vector<Ints> shapes(ports.size());
    std::vector<DLTensor> tensors;
    for (size_t i = 0; i < ports.size(); ++i) {
      shapes[i] = given_[i] ? given_[i]->shape() : shapeWith(ports[i], sizes);
      tensors.push_back({.ndim = static_cast<int32_t>(shapes[i].size()), .shape = shapes[i].data()});
    }
    return module_.api().set_shapes(module_.context(), tensors.data()) == KILN_OK;
  }

  /// What one size tends to be, given the others: equal to one, or the sum or the difference of two.
  std::vector<int64_t> candidatesFor(const std::string& symbol, bool allowsOne) const {
    Sizes others = allSizes();
    others.erase(symbol);
    std::set<int64_t> plain, sums, differences;
    for (const auto& [name, size] : others) plain.insert(size);
    for (const int64_t a : plain) {
      for (const int64_t b : plain) {
        sums.insert(a + b);
        if (a >= b) differences.insert(a - b);
      }
    }
    std::vector<int64_t> all;
    for (const auto* kind : {&plain, &sums, &differences}) all.insert(all.end(), kind->begin(), kind->end());
    std::erase_if(all, [](int64_t size) { return size <= 1; });
    if (allowsOne) all.insert(all.end(), {1, 0});
    return all;
  }

  bool change(Sizes::iterator first, int count, bool allowsOne) {
    if (count == 0) return isAccepted();
    for (auto symbol = first; symbol != guesses_.end(); ++symbol) {
      const int64_t typical = symbol->second;
      for (const int64_t size : candidatesFor(symbol->first, allowsOne)) {
        symbol->second = size;
        if (attempts_ < kMostAttempts && change(std::next(symbol), count - 1, allowsOne)) return true;
      }
      symbol->second = typical;
    }
    return false;
  }

  const Module& module_;
  const GivenInputs& given_;
  Sizes known_, guesses_;
  int attempts_ = 0;
};

}  // namespace

Sizes guessSizes(const Module& module, const GivenInputs& given, const Sizes& chosen) {
  return Search(module, given, chosen).run();
}

std::string toString(const Sizes& sizes) {
  return join(sizes, ", ", [](const auto& size) { return fmt::format("{}={}", size.first, size.second); });
}

}  // namespace kiln
