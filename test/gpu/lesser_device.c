/* When preloaded, makes every OpenCL device report zero for the property numbered $ZERO_PROPERTY. With
 * $CRUDE_HALVES, write_imagef rounds to a half as crudely as OpenCL allows. */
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

cl_program clCreateProgramWithSource(cl_context context, cl_uint count, const char** texts,
                                     const size_t* lengths, cl_int* status) {
  __typeof__(&clCreateProgramWithSource) real =
      (__typeof__(real))dlsym(RTLD_NEXT, "clCreateProgramWithSource");
  if (getenv("CRUDE_HALVES") == NULL || count != 1) return real(context, count, texts, lengths, status);
  const char* both[] = {
      "void write_crudely(__write_only image2d_t image, int2 at, float4 x) {\n"
      "  write_imagef(image, at, select(as_float4(as_int4(x) & ~0x1fff), (float4)0, fabs(x) < 0x1p-14f));\n"
      "}\n"
      "#undef write_imagef\n"
      "#define write_imagef write_crudely\n",
      texts[0]};
  const size_t bothLengths[] = {0, lengths != NULL ? lengths[0] : 0};
  return real(context, 2, both, bothLengths, status);
}
