// found/TARGET holds inputs that once made that target crash. tools/fuzz looks for more.
#include <gtest/gtest.h>

#include <filesystem>

#include "lib/support/file.h"
#include "test/fuzz/targets.h"

namespace kiln::test {
namespace {

TEST(Fuzzing, WhatItFoundStaysFixed) {
  namespace fs = std::filesystem;
  int replayed = 0;
  for (const fs::path& folder :
       fs::directory_iterator(fs::path(std::getenv("KILN_SOURCE_DIR")) / "test/fuzz/found")) {
    for (const fs::path& input : fs::directory_iterator(folder)) {
      EXPECT_NO_THROW(fuzzTargets().at(folder.filename())(readFile(input))) << input;
      ++replayed;
    }
  }
  EXPECT_GT(replayed, 0);
}

}  // namespace
}  // namespace kiln::test
