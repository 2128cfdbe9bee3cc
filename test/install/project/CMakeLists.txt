# A user's project, which the tests build against an installed Kiln.
cmake_minimum_required(VERSION 3.22)
project(Sums C)
find_package(Kiln 0.1 REQUIRED)

kiln_add_model(first first.onnx OPTIONS --dim rows=1)
kiln_add_model(second second.onnx SHARED SEPARATE_WEIGHTS)
add_executable(sums print_sums.c)
target_link_libraries(sums PRIVATE first second Kiln::headers)
