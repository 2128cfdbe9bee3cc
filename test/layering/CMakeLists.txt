find_package(Python3 REQUIRED)
add_test(NAME layering COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/check.py ${PROJECT_SOURCE_DIR} ${KILN_COMPONENTS})
