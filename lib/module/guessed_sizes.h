// Sizes for the symbols of inputs that are made up.
#pragma once

#include "lib/module/inputs.h"
#include "lib/module/module.h"
#include "lib/support/error.h"

namespace kiln {

/// For each symbol that neither `chosen` nor a given input decides: its typical size, unless the module
/// refuses that. A mask's length may have to be a cache's plus the prompt's, and no typical size knows so.
Sizes guessSizes(const Module& module, const GivenInputs& given, const Sizes& chosen = {});

/// Such as "batch=1, length=128".
std::string toString(const Sizes& sizes);

/// Runs `action`. An error may come of the guesses, so its message names them.
template <typename Action>
decltype(auto) blamingGuesses(const Sizes& guessed, Action&& action) {
  try {
    return action();
  } catch (const UserError& error) {
    if (guessed.empty()) throw;
    fail("{}; the inputs were made up with {}; set a size with --dim NAME=N, or give the inputs with --input",
         error.what(), toString(guessed));
  }
}

}  // namespace kiln
