kiln_component(kiln_harness USES kiln_driver kiln_module kiln_reference GTest::gtest)
set_source_files_properties(emulator.cpp PROPERTIES COMPILE_DEFINITIONS "KILN_CLANG=\"${KILN_CLANG}\"")
