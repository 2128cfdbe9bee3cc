/* The C interface of a Kiln module.
 *
 * A module exports one function, which returns a table of the others. Within an ABI version, structs that
 * start with `size` only grow at their end, zero is every field's default, and nothing else changes.
 *
 * A context serves one thread at a time. Contexts are independent of each other, and share the weights.
 * No function aborts, prints or changes the state of the process. On Windows, paths are UTF-8. */
#ifndef KILN_MODULE_H_
#define KILN_MODULE_H_

#include <stddef.h>
#include <stdint.h>

#if defined(__has_include) && !defined(DLPACK_DLPACK_H_) && !defined(KILN_OWN_DLPACK)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

#ifndef DLPACK_DLPACK_H_
/* The part of DLPack that modules use, for programs that do not have its header. */
typedef enum { kDLCPU = 1, kDLCUDA = 2, kDLCUDAHost = 3, kDLOpenCL = 4, kDLCUDAManaged = 13 } DLDeviceType;
typedef enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6 } DLDataTypeCode;
typedef struct {
  DLDeviceType device_type;
  int32_t device_id;
} DLDevice;
typedef struct {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} DLDataType;
typedef struct {
  void* data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
} DLTensor;
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define KILN_ABI_VERSION 1

typedef enum {
  KILN_OK = 0,
  KILN_INVALID_ARGUMENT = 1, /* A wrong shape, dtype, device, pointer or option. */
  KILN_INVALID_DATA = 2,     /* The inputs' values are wrong, such as an index out of range. */
  KILN_OUT_OF_MEMORY = 3,
  KILN_UNAVAILABLE = 4, /* This machine lacks the instructions, the driver, the device or the weights. */
  KILN_DEVICE_ERROR = 5,
  KILN_STOPPED = 6, /* The observer or the progress callback asked for it. */
  KILN_DAMAGED = 7  /* The module or its weights do not match their checksum. */
} KilnStatus;

typedef enum { KILN_INPUT = 0, KILN_OUTPUT = 1 } KilnDirection;

typedef struct KilnContext KilnContext;

/* An input or an output. What it points to lasts as long as the module is loaded. */
typedef struct {
  const char* name; /* As in the ONNX file, and followed by a zero. */
  size_t name_length;
  const int64_t* shape; /* -1 where the size is not fixed. */
  int32_t ndim;
  DLDataType dtype;        /* Types narrower than a byte take a byte each, and have `bits` = 8. */
  int32_t depends_on_data; /* Nonzero for an output whose shape only a run can tell. */
} KilnPort;

typedef struct {
  const char* name; /* The symbol, or for an output a formula; empty for a fixed size. */
  int64_t min, typical, max;
} KilnDim;

typedef struct {
  uint32_t size;    /* sizeof(KilnOptions) */
  int32_t threads;  /* CPU. Zero: one for each core that the process may keep busy. */
  int32_t device;   /* The CUDA device, or the OpenCL device within its platform. */
  int32_t platform; /* OpenCL. */
  void* stream;     /* The caller's CUstream (the default one is 0x1), or in-order cl_command_queue. */
  const char* cache_folder; /* OpenCL: an existing folder in which to keep built programs. */
  /* For a module with separate weights. Null: the module's own path, with the extension ".weights". */
  const char* weights_path;
  /* The first context compares the module and its weights with their checksums, and later ones rely on it.
   * Nonzero `verify` compares them again. Otherwise, nonzero `skip_checksums` leaves them unread. */
  int32_t verify;
  int64_t skip_checksums; /* Of 64 bits, to lie beyond the padding that ended the shorter struct. */
  /* CPU. Contexts with the same nonzero number here, and the same `threads`, share one pool of workers. */
  int64_t thread_group;
} KilnOptions;

/* The time of one operation: an entry of the metadata's "kernels". */
typedef struct {
  int64_t start_ns;    /* Of its first launch, from the start of the run. */
  int64_t duration_ns; /* Of all its launches. */
  int64_t launches;
} KilnTiming;

/* Called after each operation; may call `read_storage`. A nonzero result stops the run. */
typedef int (*KilnObserver)(void* user, KilnContext* context, int32_t operation);

typedef struct {
  uint32_t size;     /* Of this struct in the module. */
  int32_t operation; /* The one that runs, or ran last; -1 before the first. */
  void* user;
  double fraction; /* An estimate of the work done, from 0 to 1. It never falls. */
} KilnProgress;

/* Called on the caller's thread about every 50 ms of a run, so never in a shorter one. It must not use the
 * context. A nonzero result stops the run, and leaves its outputs undefined. */
typedef int (*KilnProgressCallback)(const KilnProgress* progress);

typedef struct {
  uint32_t size;       /* sizeof(KilnRunOptions) */
  KilnTiming* timings; /* Room for `operation_count()` entries, which the run fills. */
  KilnObserver observer;
  void* user; /* For both callbacks. */
  KilnProgressCallback progress;
} KilnRunOptions;

typedef struct {
  uint32_t size; /* Of this table in the module. */

  /* JSON: the target, requirements, memory needs, kernels and build options. In a CUDA module with several
     plans, it describes that of the GPU that was opened last. */
  const char* (*metadata)(void);
  int32_t (*port_count)(KilnDirection direction);
  KilnStatus (*describe_port)(KilnDirection direction, int32_t index, KilnPort* port);
  KilnStatus (*describe_dim)(KilnDirection direction, int32_t index, int32_t axis, KilnDim* dim);
  int32_t (*operation_count)(void); /* For CUDA, that of the longest plan. */

  /* `options` may be null. After a failure too, ask `*context` for the last error and destroy it. */
  KilnStatus (*create)(const KilnOptions* options, KilnContext** context);
  void (*destroy)(KilnContext* context);
  /* The message of the last failure, until the next call on this context. */
  const char* (*last_error)(const KilnContext* context);

  /* Checks the shapes of all inputs, in order, and works out those of the outputs. Reads no data. */
  KilnStatus (*set_shapes)(KilnContext* context, const DLTensor* inputs);
  /* Writes `ndim` sizes, for the last `set_shapes` or run; -1 for one that only a run can tell. */
  KilnStatus (*output_shape)(KilnContext* context, int32_t index, int64_t* shape);

  /* Takes all inputs and all outputs, in order: dense, row-major, aligned to their element, on the host or on
   * the context's device. No output may overlap another tensor. `options` may be null.
   *
   * The exception is an output that `continues` an input, by the metadata, as a cache does. The two may share
   * their `data`, and have the strides of a buffer with room to spare along the axis that grows.
   *
   * An output whose `data` is null becomes a view of the context's own memory, valid until the next run, to
   * which it may be passed again as that output. The view is on the host unless `device` names the GPU. An
   * output that depends on data must be passed this way.
   *
   * With the caller's stream and every tensor on the device, the work may still be queued on return. */
  KilnStatus (*run)(KilnContext* context, const DLTensor* inputs, DLTensor* outputs,
                    const KilnRunOptions* options);

  /* What the context holds for activations and scratch, without the weights. */
  int64_t (*memory_bytes)(const KilnContext* context);
  /* For an observer: sets `*bytes` to the size of one of the plan's storages, and copies as much of it as
   * fits in `capacity` to the host. */
  KilnStatus (*read_storage)(KilnContext* context, int32_t storage, void* to, int64_t capacity,
                             int64_t* bytes);
  /* The file of separate weights that the context found, or null. Older modules' tables end before this. */
  const char* (*weights_path)(const KilnContext* context);
} KilnApi;

/* The entry point, for dlsym or GetProcAddress. Returns null if the module does not serve that ABI version.
 */
typedef const KilnApi* (*KilnEntryPoint)(uint32_t abi_version);
#define KILN_ENTRY_POINT "kiln_module_api"

#ifdef __cplusplus
}
#endif

#endif /* KILN_MODULE_H_ */
