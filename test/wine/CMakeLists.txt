kiln_python_tests()

# The Windows programs that load modules. Without MinGW they are missing, and their tests skip.
find_program(KILN_MINGW x86_64-w64-mingw32-gcc-posix)
if(KILN_MINGW)
  set(programs run_tensors scenarios)
  foreach(name IN LISTS programs)
    add_custom_command(OUTPUT ${name}.exe DEPENDS ${name}.c host.h ${PROJECT_SOURCE_DIR}/include/kiln/module.h
      COMMAND ${KILN_MINGW} -O1 -Wall -Werror -municode -I${PROJECT_SOURCE_DIR}/include
              ${CMAKE_CURRENT_SOURCE_DIR}/${name}.c -o ${name}.exe VERBATIM)
  endforeach()
  list(TRANSFORM programs APPEND .exe)
  add_custom_target(wine_programs ALL DEPENDS ${programs})
endif()
