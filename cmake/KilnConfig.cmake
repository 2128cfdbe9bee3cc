# What find_package(Kiln) gives: the program Kiln::kiln, the interface Kiln::headers for kiln/module.h, and
# kiln_add_model. docs/builds.md describes them.
if(CMAKE_VERSION VERSION_LESS 3.22)
  set(Kiln_FOUND FALSE)
  set(Kiln_NOT_FOUND_MESSAGE "Kiln needs CMake 3.22 or later")
  return()
endif()
cmake_policy(VERSION 3.22)

if(NOT TARGET Kiln::kiln)
  # /lib may be a link into /usr.
  file(REAL_PATH "${CMAKE_CURRENT_LIST_DIR}" _kiln_prefix)
  cmake_path(SET _kiln_prefix NORMALIZE "${_kiln_prefix}/../../..")
  add_executable(Kiln::kiln IMPORTED)
  set_target_properties(Kiln::kiln PROPERTIES IMPORTED_LOCATION "${_kiln_prefix}bin/kiln")
  add_library(Kiln::headers INTERFACE IMPORTED)
  target_include_directories(Kiln::headers INTERFACE "${_kiln_prefix}include")
  unset(_kiln_prefix)
endif()

# kiln_add_model(NAME MODEL.onnx [SHARED] [SEPARATE_WEIGHTS] [OPTIONS flag...])
# Makes a library NAME, static unless SHARED, with a header NAME.h whose functions start with NAME_. Relative
# paths, in the options too, start at the current source folder. It is for the system that the project is for.
function(kiln_add_model name model)
  cmake_parse_arguments(PARSE_ARGV 2 ARG "SHARED;SEPARATE_WEIGHTS" "" "OPTIONS")
  if(DEFINED ARG_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "kiln_add_model: unknown arguments ${ARG_UNPARSED_ARGUMENTS}; put flags after OPTIONS")
  endif()
  cmake_path(ABSOLUTE_PATH model NORMALIZE)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/kiln/${name}")
  if(WIN32)
    list(APPEND ARG_OPTIONS --os windows)
    set(stem "${folder}/${name}")
    set(shared "${stem}.dll")
    set(static "${stem}.lib")
  else()
    set(stem "${folder}/lib${name}")
    set(shared "${stem}.so")
    set(static "${stem}.a")
  endif()
  if(ARG_SHARED)
    set(library "${shared}")
    add_library(${name} SHARED IMPORTED GLOBAL)
  else()
    set(library "${static}")
    add_library(${name} STATIC IMPORTED GLOBAL)
  endif()
  set(outputs "${library}" "${folder}/${name}.h" "${stem}.json")
  if(WIN32 AND ARG_SHARED)
    list(APPEND outputs "${stem}.lib")
    set_target_properties(${name} PROPERTIES IMPORTED_IMPLIB "${stem}.lib")
  endif()
  if(ARG_SEPARATE_WEIGHTS)
    list(APPEND ARG_OPTIONS --separate-weights)
    list(APPEND outputs "${stem}.weights")
    set_target_properties(${name} PROPERTIES KILN_WEIGHTS "${stem}.weights")
  endif()

  file(MAKE_DIRECTORY "${folder}")
  add_custom_command(OUTPUT ${outputs}
    COMMAND Kiln::kiln compile "${model}" -o "${library}" --name ${name} --manifest "${stem}.json"
            --depfile "${stem}.d" ${ARG_OPTIONS}
    COMMAND "${CMAKE_COMMAND}" -E rename "${stem}.h" "${folder}/${name}.h"
    DEPENDS "${model}" "$<TARGET_FILE:Kiln::kiln>"
    DEPFILE "${stem}.d"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMENT "Compiling model ${name}" VERBATIM)
  add_custom_target(${name}_compile ALL DEPENDS ${outputs})
  add_dependencies(${name} ${name}_compile)
  set_target_properties(${name} PROPERTIES
    IMPORTED_LOCATION "${library}" IMPORTED_NO_SONAME TRUE INTERFACE_INCLUDE_DIRECTORIES "${folder}"
    KILN_MANIFEST "${stem}.json")
endfunction()
