// Runs AMX's instructions on an x86 processor that lacks them, from the signal that each one raises.
#pragma once

#include <csignal>
#include <cstdint>

namespace kiln::test {

/// While it lives. It holds the tiles of one thread.
class AmxEmulator {
 public:
  struct Counts {
    int64_t loads = 0, products = 0, stores = 0;
  };

  AmxEmulator();
  AmxEmulator(const AmxEmulator&) = delete;
  AmxEmulator& operator=(const AmxEmulator&) = delete;
  ~AmxEmulator();

  static Counts counts();

 private:
  struct sigaction previous_{};
};

}  // namespace kiln::test
