// What every backend needs to work out the values of its knobs.
#pragma once

#include "lib/graph/graph.h"

namespace kiln {

inline int64_t divideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// A tile that a config holds as one knob for each axis: "<stem>0", "<stem>1"...
struct TileKnobs {
  const char* stem;

  std::string name(size_t axis) const { return stem + std::to_string(axis); }

  Ints of(const Config& config) const {
    Ints tile;
    while (config.contains(name(tile.size()))) tile.push_back(config.at(name(tile.size())));
    return tile;
  }

  Config with(Config config, const Ints& tile) const {
    for (size_t axis = 0; axis < tile.size(); ++axis) config[name(axis)] = tile[axis];
    return config;
  }
};

}  // namespace kiln
