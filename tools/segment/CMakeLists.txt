# It is copied alone beside a module, so all but the C library is linked in.
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
# Debian's NIFTIConfig.cmake names files that it does not install.
find_path(NIFTI_INCLUDE_DIR nifti2_io.h PATH_SUFFIXES nifti REQUIRED)
foreach(name IN ITEMS nifti2 znz z)
  find_library(STATIC_${name} lib${name}.a REQUIRED)
  list(APPEND archives ${STATIC_${name}})
endforeach()

string(TOLOWER ${CMAKE_SYSTEM_NAME} system)
add_executable(kiln-segment cases.cpp main.cpp nifti.cpp scan.cpp segmenter.cpp streams.cpp system_${system}.cpp)
target_include_directories(kiln-segment PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(kiln-segment SYSTEM PRIVATE ${NIFTI_INCLUDE_DIR})
target_compile_definitions(kiln-segment PRIVATE HAVE_ZLIB "KILN_VERSION=\"${PROJECT_VERSION}\"")
target_link_libraries(kiln-segment PRIVATE
  ${archives} CLI11::CLI11 nlohmann_json::nlohmann_json fmt::fmt-header-only Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(kiln-segment PRIVATE -static-libstdc++ -static-libgcc)
if(NOT CMAKE_BUILD_TYPE)
  target_compile_options(kiln-segment PRIVATE -O2)
endif()
