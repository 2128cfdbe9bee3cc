# Runs while Kiln installs. Copies the licence notices of the Debian packages whose code the programs carry.

# A notice may refer to the text of a common licence, which then comes along.
function(kiln_install_notice package)
  set(notices "${CMAKE_INSTALL_PREFIX}/share/doc/kiln/notices")
  file(REAL_PATH "/usr/share/doc/${package}/copyright" notice)
  if(NOT EXISTS "${notice}")
    message(WARNING "There is no licence notice for ${package}; add one before you pass this installation on")
    return()
  endif()
  file(INSTALL "${notice}" DESTINATION "${notices}" RENAME ${package})
  file(READ "${notice}" text)
  string(REGEX MATCHALL "/usr/share/common-licenses/[A-Za-z0-9.-]*[A-Za-z0-9]" licences "${text}")
  foreach(licence IN LISTS licences)
    file(REAL_PATH "${licence}" real)
    cmake_path(GET licence FILENAME name)
    file(INSTALL "${real}" DESTINATION "${notices}/common-licenses" RENAME "${name}" OPTIONAL)
  endforeach()
endfunction()

# Every build for Linux links these in, or compiles their headers.
if(NOT DEFINED packages)
  set(packages llvm-19-dev liblld-19-dev libonnx-dev libprotobuf-dev libfmt-dev libcli11-dev nlohmann-json3-dev
               libnifti2-dev zlib1g-dev)
endif()
foreach(package IN LISTS packages)
  kiln_install_notice(${package})
endforeach()
