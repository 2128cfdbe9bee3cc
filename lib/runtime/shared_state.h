// What contexts share, such as the weights on one GPU: made by the first and freed by the last.
#pragma once

#include "lib/runtime/system.h"

namespace kiln::runtime {

/// The word holds the number of the process that has it. A forked child takes over a lock that one of its
/// parent's threads held, since that thread will never give it back.
class Lock {
 public:
  explicit Lock(uint32_t& word) : word_(word) {
    const auto self = static_cast<uint32_t>(processId());
    while (__atomic_exchange_n(&word_, self, __ATOMIC_ACQUIRE) == self) sleepWhileEqual(&word_, self);
  }
  Lock(const Lock&) = delete;
  ~Lock() {
    __atomic_store_n(&word_, 0, __ATOMIC_RELEASE);
    wakeSleepers(&word_);
  }

 private:
  uint32_t& word_;
};

/// A counted reference to the one `State` for a `State::Key`.
template <typename State>
class Shared {
 public:
  using Key = typename State::Key;

  Shared() = default;
  Shared(const Shared&) = delete;
  ~Shared() { release(); }

  void release() {
    Entry* const entry = entry_;
    if (entry == nullptr) return;
    entry_ = nullptr;
    const Lock lock(lockWord_);
    if (--entry->users > 0) return;
    Entry** link = &first_;
    while (*link != entry) link = &(*link)->next;
    *link = entry->next;
    destroy(entry);
  }

  /// Calls `state.open(key, error, extras...)` if there is none yet. Its destructor undoes a failed one.
  template <typename Error, typename... Extras>
  bool acquire(Key key, Error& error, Extras... extras) {
    const Lock lock(lockWord_);
    Entry* entry = first_;
    while (entry != nullptr && entry->key != key) entry = entry->next;
    if (entry == nullptr) {
      if ((entry = create<Entry>(key, first_)) == nullptr) return error.outOfMemory();
      if (!entry->state.open(key, error, extras...)) {
        destroy(entry);
        return false;
      }
      first_ = entry;
    }
    ++(entry_ = entry)->users;
    return true;
  }

  explicit operator bool() const { return entry_ != nullptr; }
  State* operator->() const { return &entry_->state; }
  State& operator*() const { return entry_->state; }

 private:
  struct Entry {
    Entry(Key key, Entry* next) : key(key), next(next) {}
    Key key;
    Entry* next;
    int users = 0;
    State state;
  };

  static inline uint32_t lockWord_ = 0;
  static inline Entry* first_ = nullptr;
  Entry* entry_ = nullptr;
};

}  // namespace kiln::runtime
