kiln_component(kiln_cuda USES kiln_gpu PRIVATE ${CMAKE_DL_LIBS})
