// Walks the steps in order, giving each temporary the tightest free place when it is born.
#include <algorithm>
#include <map>
#include <set>

#include "passes/plan/passes.h"

namespace kiln {
namespace {

struct Lifetime {
  int first = -1;
  int last = -1;
};

class Liveness {
 public:
  explicit Liveness(const Plan& plan) : lifetimes(plan.storages.size()) {
    visit(plan.setup);
    const int setupEnd = now;
    visit(plan.steps);
    for (Lifetime& life : lifetimes) {
      if (life.first <= setupEnd && life.last > setupEnd) life.last = now;
    }
    // What enters or leaves a loop must last through all of its trips.
    for (const Lifetime loop : loops_) {
      for (Lifetime& life : lifetimes) {
        const bool overlaps = life.first <= loop.last && life.last >= loop.first;
        if (overlaps && (life.first < loop.first || life.last > loop.last))
          life = {std::min(life.first, loop.first), std::max(life.last, loop.last)};
      }
    }
  }

  std::vector<Lifetime> lifetimes;
  int now = 0;

 private:
  void touch(int storage) {
    if (lifetimes[storage].first < 0) lifetimes[storage].first = now;
    lifetimes[storage].last = now;
  }

  void visit(const Steps& steps) {
    for (const Step& step : steps) {
      ++now;
      if (const auto* s = std::get_if<step::Reserve>(&step)) touch(s->storage);
      if (const auto* s = std::get_if<step::Read>(&step)) touch(s->from.storage);
      if (const auto* s = std::get_if<step::Launch>(&step)) {
        for (const Address& address : s->buffers) touch(address.storage);
      } else if (const auto* s = std::get_if<step::Copy>(&step)) {
        touch(s->from.storage);
        touch(s->to.storage);
      } else if (const auto* s = std::get_if<step::If>(&step)) {
        visit(s->then);
        visit(s->otherwise);
      } else if (const auto* s = std::get_if<step::While>(&step)) {
        const int start = now;
        visit(s->body);
        loops_.push_back({start, now});
      }
    }
  }

  std::vector<Lifetime> loops_;
};

class Arena {
 public:
  int64_t allocate(int64_t bytes, int alignment) {
    bytes = std::max<int64_t>(roundUp(bytes, alignment).value(), alignment);
    int64_t end = 0;
    std::optional<std::pair<int64_t, int64_t>> tightest;  // Size and offset of a gap.
    const auto consider = [&](int64_t gap) {
      if (gap >= bytes && (!tightest || gap < tightest->first)) tightest = {gap, end};
    };
    for (const auto& [offset, length] : taken_) {
      consider(offset - end);
      end = offset + length;
    }
    consider(size - end);
    const int64_t offset = tightest ? tightest->second : end;
    taken_[offset] = bytes;
    size = std::max(size, offset + bytes);
    return offset;
  }

  void release(int64_t offset) { taken_.erase(offset); }

  int64_t size = 0;

 private:
  std::map<int64_t, int64_t> taken_;
};

class Slots {
 public:
  /// The smallest free slot that will typically hold `bytes`, or else the largest.
  int allocate(int64_t bytes) {
    if (free_.empty()) {
      free_.emplace(0, static_cast<int>(sizes.size()));
      sizes.push_back(0);
    }
    const auto fitting = free_.lower_bound(bytes);
    const int slot = free_.extract(fitting != free_.end() ? fitting : std::prev(fitting)).mapped();
    sizes[slot] = std::max(sizes[slot], bytes);
    return slot;
  }

  void release(int slot) { free_.emplace(sizes[slot], slot); }

  std::vector<int64_t> sizes;

 private:
  std::multimap<int64_t, int> free_;
};

class Images {
 public:
  /// The free image that has to grow least, or a new one if that is smaller than the growth.
  int allocate(ImageSize size) {
    const auto grown = [&](int slot) {
      return ImageSize{std::max(sizes[slot].width, size.width), std::max(sizes[slot].height, size.height)};
    };
    const auto growth = [&](int slot) { return areaOf(grown(slot)) - areaOf(sizes[slot]); };
    const auto best = std::ranges::min_element(free_, {}, growth);
    if (best == free_.end() || growth(*best) > areaOf(size)) {
      sizes.push_back(size);
      return static_cast<int>(sizes.size()) - 1;
    }
    const int slot = free_.extract(best).value();
    sizes[slot] = grown(slot);
    return slot;
  }

  void release(int slot) { free_.insert(slot); }

  std::vector<ImageSize> sizes;

 private:
  static int64_t areaOf(ImageSize size) { return size.width * size.height; }

  std::set<int> free_;
};

}  // namespace

void planMemory(Plan& plan, int alignment) {
  const Liveness liveness(plan);
  std::vector<std::vector<Storage*>> born(liveness.now + 1);
  std::vector<std::vector<Storage*>> dying(liveness.now + 1);
  for (size_t i = 0; i < plan.storages.size(); ++i) {
    if (plan.storages[i].kind != Storage::Kind::Temporary) continue;
    const Lifetime life = liveness.lifetimes[i];
    if (life.first < 0) plan.storages[i].bytes = 0;
    born[std::max(life.first, 0)].push_back(&plan.storages[i]);
    dying[std::max(life.last, 0)].push_back(&plan.storages[i]);
  }

  Arena arena;
  Slots slots;
  Images images;
  for (int now = 0; now <= liveness.now; ++now) {
    for (Storage* storage : born[now]) {
      if (storage->image) {
        storage->imageSlot = images.allocate(*storage->image);
      } else if (storage->bytes.isConst()) {
        storage->arenaOffset = arena.allocate(storage->bytes.value(), alignment);
      } else {
        storage->slot = slots.allocate(typicalValue(storage->bytes));
      }
    }
    for (const Storage* storage : dying[now]) {
      if (storage->image) images.release(storage->imageSlot);
      if (storage->slot) slots.release(*storage->slot);
      if (storage->arenaOffset) arena.release(*storage->arenaOffset);
    }
  }
  plan.images = images.sizes;
  for (Storage& storage : plan.storages) {
    if (!storage.image || storage.kind != Storage::Kind::Constant) continue;
    storage.imageSlot = static_cast<int>(plan.images.size());
    plan.images.push_back(*storage.image);
  }
  plan.arenaBytes = arena.size;
  plan.slotCount = static_cast<int>(slots.sizes.size());
}

}  // namespace kiln
