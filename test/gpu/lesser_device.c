/* When preloaded, makes every OpenCL device report zero for the property numbered $ZERO_PROPERTY. */
#define CL_TARGET_OPENCL_VERSION 120
#define _GNU_SOURCE
#include <CL/cl.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

cl_int clGetDeviceInfo(cl_device_id device, cl_device_info property, size_t size, void* value, size_t* used) {
  __typeof__(&clGetDeviceInfo) real = (__typeof__(real))dlsym(RTLD_NEXT, "clGetDeviceInfo");
  const cl_int result = real(device, property, size, value, used);
  const char* zeroed = getenv("ZERO_PROPERTY");
  if (value != NULL && zeroed != NULL && property == strtoul(zeroed, NULL, 10)) memset(value, 0, size);
  return result;
}
