// A model's inputs, from the files that a user names or from a seed.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/module/module_info.h"

namespace kiln {

/// One entry for each port, empty where no file was given.
using GivenInputs = std::vector<std::optional<Tensor>>;
/// By symbol.
using Sizes = std::map<std::string, int64_t>;

/// Each argument is NAME=FILE; or an .npz keyed by the inputs' names; or the file of a model's only input.
GivenInputs readInputs(const std::vector<PortInfo>& ports, const std::vector<std::string>& arguments);
/// Refuses to go without one.
std::vector<Tensor> requireInputs(const std::vector<PortInfo>& ports, const GivenInputs& given);
/// Makes up the missing ones. A symbol has its size in `sizes`, or that which a given input shows, or its
/// typical one.
std::vector<Tensor> completeInputs(const std::vector<PortInfo>& ports, const GivenInputs& given,
                                   uint64_t seed = 0, Sizes sizes = {});

Sizes sizesShownBy(const std::vector<PortInfo>& ports, const GivenInputs& given);
/// A symbol that `sizes` lacks has its typical size.
Ints shapeWith(const PortInfo& port, const Sizes& sizes);

/// Floats are uniform in (-1, 1). Integers of 32 and 64 bits are 0 or 1, which suits most indices and masks;
/// narrower ones cover their range. The same on every machine.
Tensor seededTensor(DType dtype, const Ints& shape, uint64_t seed);

}  // namespace kiln
