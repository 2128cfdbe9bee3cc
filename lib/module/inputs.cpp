#include "lib/module/inputs.h"

#include <map>
#include <random>

#include "lib/module/tensor_files.h"
#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

[[noreturn]] void refuseName(const std::vector<PortInfo>& ports, const std::string& typed) {
  std::vector<std::string> names;
  for (const PortInfo& port : ports) names.push_back(port.name);
  fail("the model has no input '{}' (it has {}){}", typed,
       names.empty() ? "none" : "'" + join(names, "', '") + "'", suggestion(typed, names));
}

/// Both names and paths may hold '=', so this looks for the longest name that fits.
const PortInfo* portNamedBy(const std::vector<PortInfo>& ports, const std::string& argument) {
  const PortInfo* best = nullptr;
  for (const PortInfo& port : ports) {
    if (argument.starts_with(port.name + "=") && (best == nullptr || port.name.size() > best->name.size()))
      best = &port;
  }
  return best;
}

std::vector<NamedTensor> readArgument(const std::vector<PortInfo>& ports, const std::string& argument) {
  if (const PortInfo* port = portNamedBy(ports, argument)) {
    return {{port->name, readTensorFile(argument.substr(port->name.size() + 1), port->name)}};
  }
  if (const size_t equals = argument.find('='); equals != std::string::npos)
    refuseName(ports, argument.substr(0, equals));
  if (ports.size() == 1) return {{ports[0].name, readTensorFile(argument, ports[0].name)}};
  if (!argument.ends_with(".npz")) fail("say which input '{0}' is for, as in --input NAME={0}", argument);
  return readNpz(argument);
}

std::map<std::string, int64_t> sizesShownBy(const std::vector<PortInfo>& ports, const GivenInputs& given) {
  std::map<std::string, int64_t> sizes;
  for (size_t i = 0; i < given.size(); ++i) {
    if (!given[i] || given[i]->rank() != std::ssize(ports[i].dims)) continue;
    for (int axis = 0; axis < given[i]->rank(); ++axis)
      sizes.emplace(ports[i].dims[axis].name, given[i]->shape()[axis]);
  }
  sizes.erase("");
  return sizes;
}

}  // namespace

GivenInputs readInputs(const std::vector<PortInfo>& ports, const std::vector<std::string>& arguments) {
  GivenInputs given(ports.size());
  for (const std::string& argument : arguments) {
    for (const auto& [name, tensor] : readArgument(ports, argument)) {
      size_t i = 0;
      while (i < ports.size() && ports[i].name != name) ++i;
      if (i == ports.size()) refuseName(ports, name);
      if (given[i]) fail("input '{}' is given twice", name);
      given[i] = narrowedTo(ports[i].dtype, tensor);
    }
  }
  return given;
}

std::vector<Tensor> requireInputs(const std::vector<PortInfo>& ports, const GivenInputs& given) {
  for (size_t i = 0; i < ports.size(); ++i) {
    if (!given[i]) fail("input '{0}' is missing; add --input {0}=FILE", ports[i].name);
  }
  return completeInputs(ports, given);
}

std::vector<Tensor> completeInputs(const std::vector<PortInfo>& ports, const GivenInputs& given,
                                   uint64_t seed) {
  const std::map<std::string, int64_t> sizes = sizesShownBy(ports, given);
  std::vector<Tensor> inputs;
  for (size_t i = 0; i < ports.size(); ++i) {
    Ints shape;
    for (const DimInfo& dim : ports[i].dims)
      shape.push_back(sizes.contains(dim.name) ? sizes.at(dim.name) : dim.typical);
    inputs.push_back(i < given.size() && given[i] ? *given[i]
                                                  : seededTensor(ports[i].dtype, shape, seed + i));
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
