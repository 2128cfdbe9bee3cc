kiln_test(stress_test kiln_harness)
target_compile_definitions(stress_test PRIVATE KILN_CLANG="${KILN_CLANG}")

set(runtime ${PROJECT_SOURCE_DIR}/lib/runtime)
add_executable(pool_races pool/races.cpp ${runtime}/thread_pool.cpp ${runtime}/system_linux.cpp
               ${runtime}/cgroup.cpp ${runtime}/cores.cpp ${runtime}/error.cpp)
target_include_directories(pool_races PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_options(pool_races PRIVATE -O1 -fsanitize=thread)
target_link_options(pool_races PRIVATE -fsanitize=thread)
set_target_properties(pool_races PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test/bin)
add_test(NAME Endurance.TheThreadPoolHasNoRace COMMAND pool_races)
# Where the kernel's address randomisation leaves ThreadSanitizer no room, its own message says so.
set_tests_properties(Endurance.TheThreadPoolHasNoRace PROPERTIES
  SKIP_REGULAR_EXPRESSION "unexpected memory mapping;personality")
