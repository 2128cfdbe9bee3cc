# Runs while a portable build installs. Copies the shared libraries of ${program} that a machine may lack, and
# the notices of all that the program carries.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES "${program}" RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^(ld-linux.*|libc|libm|libgcc_s|libstdc\\+\\+)\\.so")
foreach(library IN LISTS libraries)
  # A wheel cannot hold links, so the file itself takes the name that the program asks for.
  file(REAL_PATH "${library}" real)
  cmake_path(GET library FILENAME name)
  file(INSTALL "${real}" DESTINATION "${CMAKE_INSTALL_PREFIX}/lib/kiln" RENAME "${name}")
endforeach()

foreach(package llvm-19-dev liblld-19-dev libonnx-dev libprotobuf-dev libfmt-dev libcli11-dev nlohmann-json3-dev
                libssl-dev zlib1g-dev libzstd-dev)
  file(REAL_PATH "/usr/share/doc/${package}/copyright" notice)
  file(INSTALL "${notice}" DESTINATION "${CMAKE_INSTALL_PREFIX}/share/doc/kiln/notices" RENAME ${package} OPTIONAL)
endforeach()
