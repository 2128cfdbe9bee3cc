# Runs while a portable build installs. Copies the shared libraries of ${program} that a machine may lack, each
# with its licence notice.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES "${program}" RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^(ld-linux.*|libc|libm|libgcc_s|libstdc\\+\\+)\\.so")
foreach(library IN LISTS libraries)
  # A wheel cannot hold links, so the file itself takes the name that the program asks for.
  file(REAL_PATH "${library}" real)
  cmake_path(GET library FILENAME name)
  file(INSTALL "${real}" DESTINATION "${CMAKE_INSTALL_PREFIX}/lib/kiln" RENAME "${name}")
  # Debian knows a library by one of its two paths, under /lib or /usr/lib.
  cmake_path(GET real FILENAME real_name)
  execute_process(COMMAND dpkg-query --search "*/${real_name}" OUTPUT_VARIABLE owner ERROR_QUIET)
  string(REGEX MATCH "^[^:]+" package "${owner}")
  if(NOT package)
    set(package "${name}")
  endif()
  kiln_install_notice(${package})
endforeach()
