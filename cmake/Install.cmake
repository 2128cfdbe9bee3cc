# What `cmake --install` puts under a prefix, and how CPack makes a .deb or an archive of it. A wheel takes the
# component "kiln", and has the Python package around it.
include(CMakePackageConfigHelpers)
write_basic_package_version_file(KilnConfigVersion.cmake COMPATIBILITY SameMajorVersion ARCH_INDEPENDENT)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME kiln)
install(TARGETS kiln kiln-measure kiln-segment RUNTIME DESTINATION bin)
install(DIRECTORY include/kiln DESTINATION include)
install(FILES cmake/KilnConfig.cmake ${PROJECT_BINARY_DIR}/KilnConfigVersion.cmake DESTINATION lib/cmake/Kiln)
install(FILES README.md DESTINATION share/doc/kiln)
install(DIRECTORY docs DESTINATION share/doc/kiln)
install(SCRIPT cmake/Notices.cmake)
install(DIRECTORY tools/python/kiln DESTINATION lib/python3/dist-packages COMPONENT python
        PATTERN __pycache__ EXCLUDE)

# CMake ends a path that it will rewrite with a colon, which makes the loader search the working directory.
set_target_properties(kiln kiln-measure PROPERTIES BUILD_WITH_INSTALL_RPATH ON)

if(KILN_PORTABLE)
  set_target_properties(kiln kiln-measure PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/kiln")
  install(CODE "set(program \"$<TARGET_FILE:kiln>\")")
  install(SCRIPT cmake/BundleLibraries.cmake)
  set(CPACK_GENERATOR TGZ)
  string(TOLOWER "kiln-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}" CPACK_PACKAGE_FILE_NAME)
else()
  set_target_properties(kiln kiln-measure PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  set(CPACK_GENERATOR DEB)
endif()

set(CPACK_PACKAGE_NAME kiln)
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Ahead-of-time compiler of ONNX models")
set(CPACK_PACKAGE_DESCRIPTION
    "Kiln compiles an ONNX model into one self-contained module for a CPU,\na CUDA GPU or an OpenCL device.")
set(CPACK_PACKAGE_CONTACT "The Kiln project" CACHE STRING "The maintainer that the .deb names")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# dpkg-shlibdeps may miss this one, since the RUNPATH leads it to a link that belongs to the -dev package.
set(CPACK_DEBIAN_PACKAGE_DEPENDS libllvm${LLVM_VERSION_MAJOR})
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS python3-numpy)
include(CPack)
