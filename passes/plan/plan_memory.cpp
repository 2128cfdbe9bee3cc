// Temporaries whose lives do not overlap share memory. Those of fixed sizes lie in one arena, placed from the
// largest down. The others take turns in slots, which grow as needed.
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
  /// The tightest place that is free for all of `life`.
  int64_t allocate(int64_t bytes, Lifetime life) {
    int64_t end = 0;
    std::optional<std::pair<int64_t, int64_t>> tightest;  // Size and offset of a gap.
    for (const Tenant& other : tenants_) {
      if (other.life.first > life.last || other.life.last < life.first) continue;
      const int64_t gap = other.offset - end;
      if (gap >= bytes && (!tightest || gap < tightest->first)) tightest = {gap, end};
      end = std::max(end, other.offset + other.bytes);
    }
    const int64_t offset = tightest ? tightest->second : end;
    tenants_.insert(std::ranges::upper_bound(tenants_, offset, {}, &Tenant::offset), {offset, bytes, life});
    size = std::max(size, offset + bytes);
    return offset;
  }

  int64_t size = 0;

 private:
  struct Tenant {
    int64_t offset, bytes;
    Lifetime life;
  };
  std::vector<Tenant> tenants_;  ///< By offset.
};

int64_t fillArena(std::vector<std::pair<Storage*, Lifetime>> fixed, int alignment) {
  std::ranges::sort(fixed, {},
                    [](const auto& each) { return std::pair(-each.first->bytes.value(), each.first); });
  Arena arena;
  for (const auto& [storage, life] : fixed)
    storage->arenaOffset = arena.allocate(roundUp(max(storage->bytes, 1), alignment).value(), life);
  return arena.size;
}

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
  std::vector<std::pair<Storage*, Lifetime>> fixed;
  for (size_t i = 0; i < plan.storages.size(); ++i) {
    if (plan.storages[i].kind != Storage::Kind::Temporary) continue;
    const Lifetime life = liveness.lifetimes[i];
    if (life.first < 0) plan.storages[i].bytes = 0;
    if (!plan.storages[i].image && plan.storages[i].bytes.isConst()) {
      fixed.emplace_back(&plan.storages[i], life);
      continue;
    }
    born[std::max(life.first, 0)].push_back(&plan.storages[i]);
    dying[std::max(life.last, 0)].push_back(&plan.storages[i]);
  }

  plan.arenaBytes = fillArena(std::move(fixed), alignment);
  Slots slots;
  Images images;
  for (int now = 0; now <= liveness.now; ++now) {
    for (Storage* storage : born[now]) {
      if (storage->image) {
        storage->imageSlot = images.allocate(*storage->image);
      } else {
        storage->slot = slots.allocate(typicalValue(storage->bytes));
      }
    }
    for (const Storage* storage : dying[now]) {
      if (storage->image) images.release(storage->imageSlot);
      if (storage->slot) slots.release(*storage->slot);
    }
  }
  plan.images = images.sizes;
  for (Storage& storage : plan.storages) {
    if (!storage.image || storage.kind != Storage::Kind::Constant) continue;
    storage.imageSlot = static_cast<int>(plan.images.size());
    plan.images.push_back(*storage.image);
  }
  plan.slotCount = static_cast<int>(slots.sizes.size());
}

}  // namespace kiln
