// Everything in Kiln that reads a file from outside. Whatever the bytes, each must return or throw a
// UserError.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace kiln::test {

using FuzzTarget = void (*)(std::string_view bytes);
const std::map<std::string, FuzzTarget>& fuzzTargets();

}  // namespace kiln::test
