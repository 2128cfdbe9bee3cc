// What a simulated kernel sees of the test driver.
#pragma once

namespace kiln::sim {

constexpr int kWarpSize = 32;

/// One lane's part in a warp-wide operation.
union Offer {
  float values[12];
  unsigned words[6];
  const void* address;
  unsigned long bits;
};

/// `site` is a line of the source; threads that wait for each other must do so on the same one.
struct Thread {
  unsigned block, number;
  unsigned char* shared;

  void (*barrier)(int site);
  /// Returns the offers of all lanes, valid until the next exchange.
  const Offer* (*exchange)(const Offer& mine, int site);
  /// `from` is null for zeros.
  void (*startCopy)(void* to, const void* from);
  void (*commitCopies)();
  void (*awaitCopies)(int pending);
  /// Does not return.
  void (*fault)(const char* reason);
};

struct Entry {
  void (*run)(void** parameters, const Thread* thread);
  int parameterCount;
};

}  // namespace kiln::sim
