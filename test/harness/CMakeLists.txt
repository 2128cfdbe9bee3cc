kiln_component(kiln_harness USES kiln_driver kiln_module kiln_reference GTest::gtest)
