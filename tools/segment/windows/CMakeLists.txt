# Cross-builds kiln-segment.exe with MinGW-w64. It is a project of its own, since Kiln's is for one system.
# `tools/bootstrap windows` fetches NIFTI_SOURCE and runs it.
cmake_minimum_required(VERSION 3.22)
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc-posix)
set(CMAKE_CXX_COMPILER x86_64-w64-mingw32-g++-posix)
file(REAL_PATH ../../.. root)
file(READ ${root}/CMakeLists.txt text)
string(REGEX MATCH "project\\(Kiln VERSION ([0-9.]+)" text "${text}")
project(KilnSegment VERSION ${CMAKE_MATCH_1} LANGUAGES C CXX)
set(NIFTI_SOURCE "" CACHE PATH "The unpacked source package nifticlib")

add_library(nifti STATIC ${NIFTI_SOURCE}/nifti2/nifti2_io.c ${NIFTI_SOURCE}/znzlib/znzlib.c)
target_include_directories(nifti SYSTEM PUBLIC ${NIFTI_SOURCE}/nifti2 ${NIFTI_SOURCE}/znzlib)
target_compile_definitions(nifti PUBLIC HAVE_ZLIB)
target_compile_options(nifti PUBLIC -O2)
target_link_libraries(nifti PUBLIC z)

# These libraries are all headers, so Linux's copies serve. The rest of /usr/include must stay out of reach.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include)
foreach(name IN ITEMS CLI fmt nlohmann)
  file(CREATE_LINK /usr/include/${name} ${PROJECT_BINARY_DIR}/include/${name} SYMBOLIC)
endforeach()

file(GLOB sources CONFIGURE_DEPENDS ${root}/tools/segment/*.cpp)
list(FILTER sources EXCLUDE REGEX "/system_[a-z]+\\.cpp$")
add_executable(kiln-segment ${sources} ../system_windows.cpp)
target_compile_features(kiln-segment PRIVATE cxx_std_20)
target_include_directories(kiln-segment PRIVATE ${root} ${root}/include)
target_include_directories(kiln-segment SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/include)
target_compile_definitions(kiln-segment PRIVATE FMT_HEADER_ONLY "KILN_VERSION=\"${PROJECT_VERSION}\"")
target_link_libraries(kiln-segment PRIVATE nifti)
target_link_options(kiln-segment PRIVATE -static -s LINKER:--no-insert-timestamp)

install(TARGETS kiln-segment RUNTIME DESTINATION .)
install(CODE "set(packages libfmt-dev libcli11-dev nlohmann-json3-dev libnifti2-dev libz-mingw-w64-dev
                           mingw-w64-common gcc-mingw-w64-base)")
install(SCRIPT ${root}/cmake/Notices.cmake)
set(CPACK_GENERATOR ZIP)
set(CPACK_PACKAGE_FILE_NAME kiln-segment-${PROJECT_VERSION}-windows-x86_64)
include(CPack)
