"""include/kiln/module.h in ctypes, which releases the GIL for the length of each call."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)

VERSION = 1
OK, INVALID_ARGUMENT, INVALID_DATA, OUT_OF_MEMORY, UNAVAILABLE = range(5)
INPUT, OUTPUT = range(2)


class DLDataType(Structure):
    _fields_ = (("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16))


class DLTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("dtype", DLDataType),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Port(Structure):
    _fields_ = (
        ("name", c_void_p),
        ("name_length", c_size_t),
        ("shape", POINTER(c_int64)),
        ("ndim", c_int32),
        ("dtype", DLDataType),
        ("depends_on_data", c_int32),
    )


class Dim(Structure):
    _fields_ = (("name", c_char_p), ("min", c_int64), ("typical", c_int64), ("max", c_int64))


class Options(Structure):
    _fields_ = (
        ("size", c_uint32),
        ("threads", c_int32),
        ("device", c_int32),
        ("platform", c_int32),
        ("stream", c_void_p),
        ("cache_folder", c_char_p),
        ("weights_path", c_char_p),
        ("verify", c_int32),
        ("skip_checksums", c_int64),
        ("thread_group", c_int64),
    )


class Timing(Structure):
    _fields_ = (("start_ns", c_int64), ("duration_ns", c_int64), ("launches", c_int64))


class Progress(Structure):
    _fields_ = (("size", c_uint32), ("operation", c_int32), ("user", c_void_p), ("fraction", c_double))


ProgressCallback = CFUNCTYPE(c_int, c_void_p)


class RunOptions(Structure):
    _fields_ = (
        ("size", c_uint32),
        ("timings", POINTER(Timing)),
        ("observer", c_void_p),
        ("user", c_void_p),
        ("progress", ProgressCallback),
    )


class Api(Structure):
    _fields_ = (
        ("size", c_uint32),
        ("metadata", CFUNCTYPE(c_char_p)),
        ("port_count", CFUNCTYPE(c_int32, c_int)),
        ("describe_port", CFUNCTYPE(c_int, c_int, c_int32, POINTER(Port))),
        ("describe_dim", CFUNCTYPE(c_int, c_int, c_int32, c_int32, POINTER(Dim))),
        ("operation_count", CFUNCTYPE(c_int32)),
        ("create", CFUNCTYPE(c_int, POINTER(Options), POINTER(c_void_p))),
        ("destroy", CFUNCTYPE(None, c_void_p)),
        ("last_error", CFUNCTYPE(c_char_p, c_void_p)),
        ("set_shapes", CFUNCTYPE(c_int, c_void_p, POINTER(DLTensor))),
        ("output_shape", CFUNCTYPE(c_int, c_void_p, c_int32, POINTER(c_int64))),
        ("run", CFUNCTYPE(c_int, c_void_p, POINTER(DLTensor), POINTER(DLTensor), POINTER(RunOptions))),
        ("memory_bytes", CFUNCTYPE(c_int64, c_void_p)),
        ("read_storage", CFUNCTYPE(c_int, c_void_p, c_int32, c_void_p, c_int64, POINTER(c_int64))),
        ("weights_path", CFUNCTYPE(c_char_p, c_void_p)),
    )


def weights_path(api: Api, context: c_void_p) -> bytes | None:
    """None too where the module's table is too short to say."""
    return api.weights_path(context) if api.size > Api.weights_path.offset else None
