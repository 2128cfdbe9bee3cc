// Calls the test driver as a CUDA program would.
#pragma once

#include <cuda.h>

#include "test/gpu/gpu_test.h"

#define KILN_TEXT(name) #name
/// The symbol that cuda.h gives a function.
#define KILN_SYMBOL(name) KILN_TEXT(name)
#define KILN_DRIVER(name) reinterpret_cast<decltype(&name)>(dlsym(kiln::test::cudaSim(), KILN_SYMBOL(name)))
