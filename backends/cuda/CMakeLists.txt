kiln_component(kiln_cuda USES kiln_gpu kiln_cache PRIVATE ${CMAKE_DL_LIBS})
