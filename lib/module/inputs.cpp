#include "lib/module/inputs.h"

#include <unistd.h>

#include <algorithm>
#include <random>

#include "lib/module/tensor_files.h"
#include "lib/module/zip.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/file_formats.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

std::vector<std::string> namesOf(const std::vector<PortInfo>& ports) {
  std::vector<std::string> names;
  for (const PortInfo& port : ports) names.push_back(port.name);
  return names;
}

bool exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

/// Both names and paths may hold '=', so a reading in which the file exists comes first, and then a longer
/// name. Null if the whole argument is a path.
const PortInfo* portNamedBy(const std::vector<PortInfo>& ports, const std::string& argument) {
  const PortInfo* best = nullptr;
  std::pair<bool, int64_t> bestRank = {exists(argument), -1};
  for (const PortInfo& port : ports) {
    if (!argument.starts_with(port.name + "=")) continue;
    const std::pair rank(exists(argument.substr(port.name.size() + 1)), std::ssize(port.name));
    if (rank > bestRank) std::tie(best, bestRank) = std::pair(&port, rank);
  }
  return best;
}

std::vector<NamedTensor> readArgument(const std::vector<PortInfo>& ports, const std::string& argument) {
  if (const PortInfo* port = portNamedBy(ports, argument)) {
    return {{port->name, readTensorFile(argument.substr(port->name.size() + 1), port->name)}};
  }
  const std::vector<std::string> names = namesOf(ports);
  if (const size_t equals = argument.find('='); equals != std::string::npos && !exists(argument)) {
    const std::string typed = argument.substr(0, equals);
    fail("the model has no input '{}' (it has {}), and there is no file '{}'{}", typed,
         names.empty() ? "none" : "'" + join(names, "', '") + "'", argument, suggestion(typed, names));
  }
  if (ports.empty()) fail("the model has no inputs; leave out --input");
  if (ports.size() == 1) return {{names[0], readTensorFile(argument, names[0])}};
  if (!hasExtension(argument, ".npz") && !fileStartsWith(argument, kZipMagic))
    fail("say which input '{0}' is for, as in --input NAME={0}", argument);
  return readNpz(argument, names);
}

}  // namespace

GivenInputs readInputs(const std::vector<PortInfo>& ports, const std::vector<std::string>& arguments) {
  GivenInputs given(ports.size());
  for (const std::string& argument : arguments) {
    for (const auto& [name, tensor] : readArgument(ports, argument)) {
      const size_t i = std::ranges::find(ports, name, &PortInfo::name) - ports.begin();
      if (given[i]) fail("input '{}' is given twice", name);
      given[i] = narrowedTo(ports[i].dtype, tensor);
    }
  }
  return given;
}

Sizes sizesShownBy(const std::vector<PortInfo>& ports, const GivenInputs& given) {
  Sizes sizes;
  for (size_t i = 0; i < given.size(); ++i) {
    if (!given[i] || given[i]->rank() != std::ssize(ports[i].dims)) continue;
    for (int axis = 0; axis < given[i]->rank(); ++axis)
      sizes.emplace(ports[i].dims[axis].name, given[i]->shape()[axis]);
  }
  sizes.erase("");
  return sizes;
}

Ints shapeWith(const PortInfo& port, const Sizes& sizes) {
  Ints shape;
  for (const DimInfo& dim : port.dims)
    shape.push_back(sizes.contains(dim.name) ? sizes.at(dim.name) : dim.typical);
  return shape;
}

std::vector<Tensor> requireInputs(const std::vector<PortInfo>& ports, const GivenInputs& given) {
  for (size_t i = 0; i < ports.size(); ++i) {
    if (!given[i]) fail("input '{0}' is missing; add --input {0}=FILE", ports[i].name);
  }
  return completeInputs(ports, given);
}

std::vector<Tensor> completeInputs(const std::vector<PortInfo>& ports, const GivenInputs& given,
                                   uint64_t seed, Sizes sizes) {
  sizes.merge(sizesShownBy(ports, given));
  std::vector<Tensor> inputs;
  for (size_t i = 0; i < ports.size(); ++i) {
    const bool isGiven = i < given.size() && given[i];
    inputs.push_back(isGiven ? *given[i]
                             : seededTensor(ports[i].dtype, shapeWith(ports[i], sizes), seed + i));
  }
  return inputs;
}

Tensor seededTensor(DType dtype, const Ints& shape, uint64_t seed) {
  std::mt19937_64 random(seed);  // The standard fixes its bits, but not those of its distributions.
  Tensor tensor(dtype, shape);
  const bool isZeroOrOne = dtype == DType::Bool || bytesOf(dtype) >= 4;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const auto bits = static_cast<int64_t>(random());
    isFloat(dtype) ? tensor.setDouble(i, static_cast<double>(bits) * 0x1p-63)
                   : tensor.setInt(i, isZeroOrOne ? bits & 1 : bits);
  }
  return tensor;
}

}  // namespace kiln
