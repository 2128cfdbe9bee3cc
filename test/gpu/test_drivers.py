"""Modules against the drivers that people have, as the CUDA test driver and PoCL play them."""

import ctypes
import importlib.util
import sys
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from workbench import BUILD, Workbench, noise, parse

import kiln

SIM = BUILD / "cuda-sim"


class OnTheTestDriver(Workbench):
    def setUp(self):
        super().setUp()
        if not SIM.is_dir():
            self.skipTest("the CUDA test driver needs cuda.h; run tools/bootstrap")
        np.save("x.npy", self.layer.x)


class OlderDrivers(OnTheTestDriver):
    def compile_with_nvrtc_12(self, flags):
        if importlib.util.find_spec("nvidia") is None or not importlib.util.find_spec("nvidia.cuda_nvrtc"):
            self.skipTest("needs NVRTC 12, which tools/bootstrap test installs")
        folder = Path(importlib.util.find_spec("nvidia.cuda_nvrtc").submodule_search_locations[0], "lib")
        self.shell(f"KILN_NVRTC={folder} kiln compile model.onnx --target cuda {flags}")

    def run_on(self, driver, gpu):
        machine = f"LD_LIBRARY_PATH={SIM} KILN_CUDA_SIM_VERSION={driver} KILN_CUDA_SIM_ARCH={gpu}"
        return f"{machine} kiln run model.so --input x=x.npy -o y.npz"

    def test_nvrtc_12_serves_every_cuda_12_driver(self):
        self.compile_with_nvrtc_12("")
        self.assertIn("CUDA 12.0 or later", self.shell("kiln inspect model.so"))
        for driver, gpu in [(12000, 75), (12000, 89), (12020, 90), (12080, 100), (12080, 120), (13000, 120)]:
            self.shell(self.run_on(driver, gpu))
            self.layer.check(np.load("y.npz")["y"])
        self.assert_refused(self.run_on(11080, 80), "serves CUDA 11.8, and the module needs 12.0")

    def test_ptx_that_is_too_new_is_named(self):
        self.compile_with_nvrtc_12("--arch sm_80")
        self.assert_refused(self.run_on(12060, 87), "needs 12.9 for its PTX")
        self.assert_refused(self.run_on(12060, 87), "--arch sm_87")
        self.shell(self.run_on(12090, 87))

    def test_a_module_for_cuda_13_says_so(self):
        self.assertIn("CUDA 13.0 or later", self.shell("kiln compile model.onnx --target cuda --arch sm_80"))
        self.assertIn("CUDA 13.0 or later", self.shell("kiln inspect model.so"))
        self.assert_refused(self.run_on(12040, 80), "needs 13.0; update the driver, or compile with NVRTC 12")

    def test_verify_names_the_test_driver_where_there_is_no_gpu_to_run_on(self):
        machine = f"LD_LIBRARY_PATH={SIM} KILN_CUDA_SIM_VERSION=11000"
        verify = f"{machine} kiln verify model.onnx --target cuda --arch sm_80"
        self.assert_refused(verify, "LD_LIBRARY_PATH=build/cuda-sim")


class Families(OnTheTestDriver):
    def setUp(self):
        super().setUp()
        graph = "(float[1, 32, 8, 16, 16] x) => (float[1, 32, 6, 14, 14] y) { y = Conv(x, w) }"
        onnx.save(parse(graph, w=noise(32, 32, 3, 3, 3)), "conv.onnx")
        np.save("x.npy", noise(1, 32, 8, 16, 16))

    def test_each_gpu_runs_its_own_plan(self):
        self.shell("kiln compile conv.onnx -o cpu.so && kiln run cpu.so --input x=x.npy -o expected.npz")
        expected = np.load("expected.npz")["y"]
        self.shell("kiln compile conv.onnx --target cuda --arch sm_75,sm_80,sm_86")
        for gpu, target in [(75, "sm_75"), (80, "sm_80"), (89, "sm_86"), (120, "sm_86")]:
            machine = f"LD_LIBRARY_PATH={SIM} KILN_CUDA_SIM_ARCH={gpu}"
            self.shell(f"{machine} kiln run conv.so --input x=x.npy -o y.npz")
            np.testing.assert_allclose(np.load("y.npz")["y"], expected, atol=1e-5 * abs(expected).max())
            script = "import kiln; print(kiln.load('conv.so').metadata['target'])"
            printed = self.shell(f"{machine} '{sys.executable}' -c \"{script}\"")
            self.assertEqual(printed.strip(), f"cuda:{target}")

    def test_a_card_is_named_as_an_architecture(self):
        for card, name in [("rtx4090", "RTX 4090"), ("L4", "L4")]:
            self.shell(f"kiln compile model.onnx --target cuda --arch {card}")
            self.assertRegex(self.shell("kiln inspect model.so"), f"(?s)cuda:sm_89.*Estimate for {name}:")
        self.assert_refused("kiln compile model.onnx --target cuda --arch gtx1080", "rtx5090")


class DeviceTensor:
    """Memory of the test driver, handed over as PyTorch hands over a CUDA tensor."""

    def __init__(self, driver, values):
        address = ctypes.c_void_p()
        assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(values.nbytes)) == 0
        self.array = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), values.shape)
        self.array[:] = values

    def __dlpack_device__(self):
        return (2, 0)

    def __dlpack__(self, **_):
        capsule = self.array.__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(tensor + 8).value = 2  # DLTensor.device.device_type
        return capsule


class Streams(OnTheTestDriver):
    def setUp(self):
        super().setUp()
        self.shell("kiln compile model.onnx --target cuda --arch sm_80")
        self.driver, context = ctypes.CDLL(str(SIM / "libcuda.so.1")), ctypes.c_void_p()
        self.driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        self.driver.cuCtxPushCurrent_v2(context)

    def test_a_dropped_tensor_lives_until_the_queued_work_has_run(self):
        side = ctypes.c_void_p()
        self.driver.cuStreamCreate(ctypes.byref(side), 0)
        y = DeviceTensor(self.driver, np.zeros((3, 48), np.float32))

        def run_and_drop():
            x = DeviceTensor(self.driver, self.layer.x)
            module.run({"x": x}, {"y": y})
            return weakref.ref(x.array)

        with kiln.load("model.so", stream=side.value) as module:
            first = run_and_drop()
            self.assertIsNotNone(first())
            while first() is not None:
                self.assertFalse(y.array.any())
                run_and_drop()
            self.layer.check(y.array)
            y.array[:] = 0
            last = run_and_drop()
            self.assertIsNotNone(last())
        self.assertIsNone(last())
        self.layer.check(y.array)

    def test_pytorchs_allocator_is_told_of_the_stream(self):
        side = ctypes.c_void_p()
        self.driver.cuStreamCreate(ctypes.byref(side), 0)
        torch = mock.Mock(Tensor=DeviceTensor)
        x, y = DeviceTensor(self.driver, self.layer.x), DeviceTensor(self.driver, noise(3, 48))
        for tensor in (x, y):
            tensor.device, tensor.record_stream = "cuda:0", mock.Mock()
        with mock.patch.dict(sys.modules, torch=torch), kiln.load("model.so", stream=side.value) as module:
            module.run({"x": x}, {"y": y})
        torch.cuda.ExternalStream.assert_called_with(side.value, "cuda:0")
        for tensor in (x, y):
            tensor.record_stream.assert_called_once_with(torch.cuda.ExternalStream.return_value)

    def test_pytorchs_default_stream_only_queues(self):
        driver = self.driver
        x, y = DeviceTensor(driver, self.layer.x), DeviceTensor(driver, np.zeros((3, 48), np.float32))
        with kiln.load("model.so", stream=0) as module:
            module.run({"x": x}, {"y": y})
            self.assertFalse(y.array.any())
            self.assertEqual(driver.cuStreamSynchronize(None), 0)
            self.layer.check(y.array)


class HalfImages(Workbench):
    def test_do_not_depend_on_how_the_device_rounds(self):
        graph = "(float[1, 4, 9, 9] x) => (float[1, 4, 5, 5] y) { a = Conv(x, v)  y = Conv(a, w) }"
        onnx.save(parse(graph, v=noise(8, 4, 3, 3), w=noise(4, 8, 3, 3)), "model.onnx")
        # Some of the values between the convs are too small for a normal half.
        np.save("x.npy", noise(1, 4, 9, 9) * np.logspace(-7, 0, 9, dtype=np.float32))
        self.shell("kiln compile model.onnx --target adreno --precision fp16")
        self.shell("kiln run model.so --input x=x.npy -o exact.npz")
        crude = f"CRUDE_HALVES=1 LD_PRELOAD={BUILD}/test/gpu/liblesser_device.so"
        self.shell(f"{crude} kiln run model.so --input x=x.npy -o crude.npz")
        np.testing.assert_array_equal(np.load("crude.npz")["y"], np.load("exact.npz")["y"])
