kiln_component(kiln_target USES kiln_support)
kiln_use_llvm(kiln_target)
# The compiler counts cores as a module will.
set(runtime ${PROJECT_SOURCE_DIR}/lib/runtime)
target_sources(kiln_target PRIVATE ${runtime}/cores.cpp ${runtime}/cgroup.cpp ${runtime}/error.cpp ${runtime}/system.cpp)
