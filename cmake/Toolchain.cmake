# Picks the compiler and the tools that keep rebuilds short. Runs before project().
find_program(KILN_CLANG NAMES clang-19 REQUIRED)
find_program(KILN_CLANGXX NAMES clang++-19 REQUIRED)
if(NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
  set(CMAKE_C_COMPILER ${KILN_CLANG})
  set(CMAKE_CXX_COMPILER ${KILN_CLANGXX})
  add_link_options(-fuse-ld=lld)
elseif(CMAKE_CXX_COMPILER MATCHES "clang")
  add_link_options(-fuse-ld=lld)
endif()

find_program(KILN_CCACHE ccache)
if(KILN_CCACHE)
  # With a base directory, checkouts in different places share cache entries.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${CMAKE_CURRENT_SOURCE_DIR} ${KILN_CCACHE})
endif()
