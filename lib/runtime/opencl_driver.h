// The part of OpenCL 1.2 that the runtime calls. test/gpu holds it against CL/cl.h.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace kiln::runtime::opencl {

using Handle = void*;

struct ImageFormat {
  unsigned order, type;
};
struct ImageDescription {
  unsigned type;
  size_t width, height;
  size_t unused[6];
};

// X(result, name, parameters...)
#define KILN_OPENCL_FUNCTIONS(X)                                                                            \
  X(int, clGetPlatformIDs, unsigned, Handle*, unsigned*)                                                    \
  X(int, clGetDeviceIDs, Handle, uint64_t, unsigned, Handle*, unsigned*)                                    \
  X(int, clGetDeviceInfo, Handle, unsigned, size_t, void*, size_t*)                                         \
  X(Handle, clCreateContext, const intptr_t*, unsigned, const Handle*, void*, void*, int*)                  \
  X(int, clRetainContext, Handle)                                                                           \
  X(int, clReleaseContext, Handle)                                                                          \
  X(Handle, clCreateCommandQueue, Handle, Handle, uint64_t, int*)                                           \
  X(int, clGetCommandQueueInfo, Handle, unsigned, size_t, void*, size_t*)                                   \
  X(int, clRetainCommandQueue, Handle)                                                                      \
  X(int, clReleaseCommandQueue, Handle)                                                                     \
  X(Handle, clCreateBuffer, Handle, uint64_t, size_t, void*, int*)                                          \
  X(Handle, clCreateImage, Handle, uint64_t, const ImageFormat*, const ImageDescription*, void*, int*)      \
  X(int, clReleaseMemObject, Handle)                                                                        \
  X(int, clEnqueueWriteBuffer, Handle, Handle, unsigned, size_t, size_t, const void*, unsigned,             \
    const Handle*, Handle*)                                                                                 \
  X(int, clEnqueueReadBuffer, Handle, Handle, unsigned, size_t, size_t, void*, unsigned, const Handle*,     \
    Handle*)                                                                                                \
  X(int, clEnqueueReadImage, Handle, Handle, unsigned, const size_t*, const size_t*, size_t, size_t, void*, \
    unsigned, const Handle*, Handle*)                                                                       \
  X(int, clEnqueueCopyBuffer, Handle, Handle, Handle, size_t, size_t, size_t, unsigned, const Handle*,      \
    Handle*)                                                                                                \
  X(int, clEnqueueFillBuffer, Handle, Handle, const void*, size_t, size_t, size_t, unsigned, const Handle*, \
    Handle*)                                                                                                \
  X(Handle, clCreateProgramWithSource, Handle, unsigned, const char**, const size_t*, int*)                 \
  X(Handle, clCreateProgramWithBinary, Handle, unsigned, const Handle*, const size_t*, const char**, int*,  \
    int*)                                                                                                   \
  X(int, clBuildProgram, Handle, unsigned, const Handle*, const char*, void*, void*)                        \
  X(int, clGetProgramInfo, Handle, unsigned, size_t, void*, size_t*)                                        \
  X(int, clGetProgramBuildInfo, Handle, Handle, unsigned, size_t, void*, size_t*)                           \
  X(int, clReleaseProgram, Handle)                                                                          \
  X(Handle, clCreateKernel, Handle, const char*, int*)                                                      \
  X(int, clGetKernelWorkGroupInfo, Handle, Handle, unsigned, size_t, void*, size_t*)                        \
  X(int, clSetKernelArg, Handle, unsigned, size_t, const void*)                                             \
  X(int, clReleaseKernel, Handle)                                                                           \
  X(int, clEnqueueNDRangeKernel, Handle, Handle, unsigned, const size_t*, const size_t*, const size_t*,     \
    unsigned, const Handle*, Handle*)                                                                       \
  X(int, clGetEventProfilingInfo, Handle, unsigned, size_t, void*, size_t*)                                 \
  X(int, clReleaseEvent, Handle)                                                                            \
  X(int, clFlush, Handle)                                                                                   \
  X(int, clFinish, Handle)

struct Driver {
#define KILN_DECLARE(Result, name, ...) Result (*name)(__VA_ARGS__);
  KILN_OPENCL_FUNCTIONS(KILN_DECLARE)
#undef KILN_DECLARE
};

// X(name here, name in cl.h, value)
#define KILN_OPENCL_CONSTANTS(X)                                 \
  X(kAllocationFailure, CL_MEM_OBJECT_ALLOCATION_FAILURE, -4)    \
  X(kOutOfHostMemory, CL_OUT_OF_HOST_MEMORY, -6)                 \
  X(kAnyDevice, CL_DEVICE_TYPE_ALL, 0xffffffff)                  \
  X(kLargestBuffer, CL_DEVICE_MAX_MEM_ALLOC_SIZE, 0x1010)        \
  X(kImageWidth, CL_DEVICE_IMAGE2D_MAX_WIDTH, 0x1011)            \
  X(kImageHeight, CL_DEVICE_IMAGE2D_MAX_HEIGHT, 0x1012)          \
  X(kHasImages, CL_DEVICE_IMAGE_SUPPORT, 0x1016)                 \
  X(kParameterBytes, CL_DEVICE_MAX_PARAMETER_SIZE, 0x1017)       \
  X(kSingleConfig, CL_DEVICE_SINGLE_FP_CONFIG, 0x101b)           \
  X(kLocalBytes, CL_DEVICE_LOCAL_MEM_SIZE, 0x1023)               \
  X(kDeviceName, CL_DEVICE_NAME, 0x102b)                         \
  X(kDriverVersion, CL_DRIVER_VERSION, 0x102d)                   \
  X(kExactDivision, CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, 1 << 7) \
  X(kQueueContext, CL_QUEUE_CONTEXT, 0x1090)                     \
  X(kQueueDevice, CL_QUEUE_DEVICE, 0x1091)                       \
  X(kQueueProperties, CL_QUEUE_PROPERTIES, 0x1093)               \
  X(kOutOfOrder, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, 1)      \
  X(kProfiling, CL_QUEUE_PROFILING_ENABLE, 2)                    \
  X(kReadWrite, CL_MEM_READ_WRITE, 1)                            \
  X(kReadOnly, CL_MEM_READ_ONLY, 4)                              \
  X(kCopyFromHost, CL_MEM_COPY_HOST_PTR, 32)                     \
  X(kRgba, CL_RGBA, 0x10b5)                                      \
  X(kHalf, CL_HALF_FLOAT, 0x10dd)                                \
  X(kFloat, CL_FLOAT, 0x10de)                                    \
  X(kImage2d, CL_MEM_OBJECT_IMAGE2D, 0x10f1)                     \
  X(kBinarySizes, CL_PROGRAM_BINARY_SIZES, 0x1165)               \
  X(kBinaries, CL_PROGRAM_BINARIES, 0x1166)                      \
  X(kBuildLog, CL_PROGRAM_BUILD_LOG, 0x1183)                     \
  X(kKernelGroupSize, CL_KERNEL_WORK_GROUP_SIZE, 0x11b0)         \
  X(kKernelLocalBytes, CL_KERNEL_LOCAL_MEM_SIZE, 0x11b2)         \
  X(kCommandStart, CL_PROFILING_COMMAND_START, 0x1282)           \
  X(kCommandEnd, CL_PROFILING_COMMAND_END, 0x1283)

#define KILN_DEFINE(name, theirs, value) constexpr auto name = value;
KILN_OPENCL_CONSTANTS(KILN_DEFINE)
#undef KILN_DEFINE

}  // namespace kiln::runtime::opencl
