"""kiln.load, and runs of what it returns."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from workbench import BUILD, SOURCE, Layer, Workbench, needs_x86, noise, parse

import kiln


class Foreign:
    """Another library's tensor: it speaks DLPack and nothing else."""

    def __init__(self, array: Any, device: int = 1) -> None:
        self.array, self.device = array, device

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device, 0

    def __dlpack__(self, stream: int | None = None, **options: Any) -> Any:
        self.stream = stream
        return self.array.__dlpack__(**options)


class OldForeign(Foreign):
    def __dlpack__(self, stream: int | None = None) -> Any:
        return self.array.__dlpack__()


def load_graph(graph: str) -> kiln.Module:
    return kiln.load(kiln.compile(parse(graph), "graph.so"))


class Runs(Workbench):
    def setUp(self) -> None:
        super().setUp()
        self.module = kiln.load(kiln.compile("model.onnx"))

    def test_describes_its_ports(self) -> None:
        self.assertEqual(self.module.inputs, (kiln.Port("x", "float32", ("rows", 64), False),))
        self.assertEqual(self.module.outputs[0].shape, ("rows", 48))
        self.assertEqual(self.module.metadata["format_version"], 1)

    def test_results_outlive_later_runs_and_the_module(self) -> None:
        inputs = [noise(rows, 64, seed=rows) for rows in (5, 1, 5, 40)]
        results = [self.module.run({"x": x})["y"] for x in inputs]
        self.assertEqual(self.module.run({"x": noise(0, 64)})["y"].shape, (0, 48))
        self.module.close()
        for x, y in zip(inputs, results, strict=True):
            self.layer.check(y, x)
        self.assertRaisesRegex(kiln.KilnError, "closed", self.module.run, {"x": inputs[0]})

    def test_uses_tensors_where_they_lie(self) -> None:
        for wrap in (np.asarray, Foreign, OldForeign):
            x, y = np.zeros((3, 64), np.float32), np.zeros((3, 48), np.float32)
            binding = self.module.bind({"x": wrap(x)}, {"y": wrap(y)})
            x[:] = self.layer.x  # A copy would not see this.
            self.assertEqual(binding.run(), {})
            self.layer.check(y)

    def test_asks_a_cuda_producer_to_order_its_work(self) -> None:
        on_host, on_gpu = Foreign(self.layer.x), Foreign(self.layer.x, device=2)
        for x in (on_host, on_gpu):
            self.module.bind({"x": x})
        self.assertEqual((on_host.stream, on_gpu.stream), (None, 1))

    def test_takes_any_layout_of_an_array(self) -> None:
        x = self.layer.x
        unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
        for array in (np.asfortranarray(x), x.repeat(2, 1)[:, ::2], x.astype(">f4"), unaligned):
            self.layer.check(self.module.run({"x": array})["y"])

    def test_a_binding_follows_an_array_that_it_must_copy(self) -> None:
        for x in (noise(64, 3).T, noise(3, 64).astype(">f4")):
            binding = self.module.bind({"x": x})
            binding.run()
            x[:] = self.layer.x
            self.layer.check(binding.run()["y"])

    def test_runs_out_of_memory_as_pytorch_does(self) -> None:
        module = load_graph("(float[1] x, int64[2] n) => (float[?, ?] y) { y = Expand(x, n) }")
        with self.assertRaises(RuntimeError) as caught:
            module.run({"x": noise(1), "n": np.int64([2**24, 2**23])})
        self.assertEqual(type(caught.exception).__name__, "OutOfMemoryError")

    def test_says_what_is_wrong_and_stays_usable(self) -> None:
        x = self.layer.x
        frozen = np.frombuffer(bytes(3 * 48 * 4), np.float32).reshape(3, 48)
        for inputs, outputs, words in [
            ({}, {}, r"lack \['x'\]"),
            ([x], {}, "as a dict"),
            ({"xx": x}, {}, "did you mean 'x'"),
            ({"x": x}, {"z": x}, "no output 'z'"),
            ({"x": x[:, :5]}, {}, r"has shape \[3, 5\], but the model expects \[rows, 64\]"),
            ({"x": x.astype(np.float64)}, {}, "is float64, but the model expects float32"),
            ({"x": x.astype(np.complex64)}, {}, "complex64"),
            ({"x": x.tolist()}, {}, "of type list"),
            ({"x": Foreign(np.asfortranarray(x))}, {}, "make it dense"),
            ({"x": x}, {"y": frozen}, "read-only"),
            ({"x": x}, {"y": Foreign(frozen)}, "read-only"),
            ({"x": x}, {"y": noise(48, 3).T}, "not dense"),
            ({"x": x}, {"y": noise(4, 48)}, r"these inputs give it \[3, 48\]"),
        ]:
            self.assertRaisesRegex(kiln.InputError, words, self.module.run, inputs, outputs)
        self.layer.check(self.module.run({"x": x})["y"])

    def test_tells_an_outputs_shape_without_a_run(self) -> None:
        self.assertEqual(self.module.output_shape({"x": (10**9, 64)}), (10**9, 48))
        self.assertRaisesRegex(kiln.InputError, "axis 1 is 64", self.module.output_shape, {"x": (3, 5)})
        self.assertRaisesRegex(
            kiln.InputError, "no output 'z'", self.module.output_shape, {"x": (3, 64)}, "z"
        )
        model = parse("(float[n] x) => (float[n] y, int64[1, ?] z) { y = Neg(x)  z = NonZero(x) }")
        two = kiln.load(kiln.compile(model, "two.so"))
        self.assertEqual([two.output_shape({"x": [4]}, name) for name in "yz"], [(4,), (1, None)])
        self.assertRaisesRegex(kiln.InputError, "name one of", two.output_shape, {"x": [4]})

    def test_threads_may_share_a_module(self) -> None:
        inputs = [noise(1 + seed % 7, 64, seed=seed) for seed in range(200)]
        with ThreadPoolExecutor(4) as pool:
            for x, result in zip(inputs, pool.map(lambda x: self.module.run({"x": x}), inputs), strict=True):
                self.layer.check(result["y"], x)

    def test_a_run_does_not_wait_for_another_and_shares_its_workers(self) -> None:
        graph = """(float[64, 64] x, int64 trips) => (float[64, 64] y) {
          y = Loop<body = step (int64 i, bool c, float[64, 64] a) => (bool c, float[64, 64] b) {
            product = MatMul(a, x)  b = Tanh(product)
          }>(trips, , x)
        }"""
        x, before = noise(64, 64) / 8, set(os.listdir("/proc/self/task"))
        module = kiln.load(kiln.compile(parse(graph), "graph.so"), threads=3)

        def run_another_then_stop(_: float) -> None:
            with ThreadPoolExecutor(1) as pool:
                y = pool.submit(module.run, {"x": x, "trips": np.int64(1)}).result(600)["y"]
                self.assertEqual(len(set(os.listdir("/proc/self/task")) - before), 2 + 1)
            np.testing.assert_allclose(y, np.tanh(x @ x), atol=1e-5)
            raise InterruptedError

        with self.assertRaises(InterruptedError):
            module.run({"x": x, "trips": np.int64(10**10)}, progress=run_another_then_stop)

    def test_profiles_each_kernel(self) -> None:
        [milliseconds] = self.module.bind({"x": self.layer.x}).profile()
        self.assertGreater(milliseconds, 0)


class Models(Workbench):
    def test_an_output_may_depend_on_data(self) -> None:
        module = load_graph("(float[n] x) => (int64[1, k] where) { where = NonZero(x) }")
        results = [module.run({"x": np.float32(x)})["where"] for x in ([0, 2, 3], [1, 0], [0])]
        self.assertEqual([result.tolist() for result in results], [[[1, 2]], [[0]], [[]]])

    def test_scalars_and_types_that_numpy_lacks(self) -> None:
        module = load_graph(
            "(bfloat16[2] x, bool flag) => (bfloat16[2] y, bool no) { y = Neg(x)  no = Not(flag) }"
        )
        result = module.run({"x": np.array([1.5, -2], ml_dtypes.bfloat16), "flag": np.True_})
        self.assertEqual((result["y"].dtype.name, result["y"].tolist()), ("bfloat16", [-1.5, 2]))
        self.assertIs(result["no"].tolist(), False)

    def test_wrong_values_are_an_input_error(self) -> None:
        module = load_graph("(float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
        self.assertRaisesRegex(kiln.InputError, "range", module.run, {"x": noise(3), "i": np.int64([7])})

    def test_python_goes_on_during_a_run(self) -> None:
        # The loop ends early only if `clock` changes while it runs.
        module = load_graph("""(int64 limit, int64 clock) => (int64 trips) {
          zero = Constant<value = int64 {0}>()
          go = Equal(zero, zero)
          start, trips = Loop<body = step (int64 i, bool c, int64 seen, int64 n)
              => (bool more, int64 now, int64 m) {
            more = Equal(seen, clock)
            now = Identity(clock)
            m = Identity(i)
          }>(limit, go, clock, zero)
        }""")
        clock, limit, done = np.zeros((), np.int64), np.int64(10**8), threading.Event()

        def tick() -> None:
            while not done.wait(0.01):
                np.add(clock, 1, out=clock)

        threading.Thread(target=tick).start()
        self.addCleanup(done.set)
        self.assertLess(module.run({"limit": limit, "clock": clock})["trips"], limit - 1)


class Loading(Workbench):
    def test_a_replaced_file_is_a_new_module(self) -> None:
        layers = [Layer(seed) for seed in range(3)]
        modules = [kiln.load(kiln.compile(layer.model, "same.so")) for layer in layers]
        for layer, module in zip(layers, modules, strict=True):
            layer.check(module.run({"x": layer.x})["y"])

    def test_a_pickle_needs_no_file(self) -> None:
        for flags in ([], ["--separate-weights"]):
            module = kiln.load(kiln.compile("model.onnx", "model.so", flags=flags), threads=1)
            kiln.compile(Layer(seed=2).model, "model.so", flags=flags)
            pickled = pickle.dumps(module)
            module.close()
            self.assertRaisesRegex(kiln.KilnError, "closed", pickle.dumps, module)
            twice = pickle.loads(pickle.dumps(pickle.loads(pickled)))
            self.layer.check(twice.run({"x": self.layer.x})["y"])

    def test_a_module_is_unloaded_with_its_last_reference(self) -> None:
        module = kiln.load(path := kiln.compile("model.onnx").resolve())
        self.assertIn(str(path), Path("/proc/self/maps").read_text())
        del module
        self.assertNotIn(str(path), Path("/proc/self/maps").read_text())

    def test_checksums_are_compared_unless_they_are_skipped(self) -> None:
        whole = kiln.compile("model.onnx").read_bytes()
        weight = self.layer.w[5, 5].tobytes()
        Path("damaged.so").write_bytes(whole.replace(weight, bytes(4)))
        self.assertRaisesRegex(kiln.KilnError, "checksum", kiln.load, "damaged.so")
        module = kiln.load("damaged.so", skip_checksums=True)
        self.layer.w[5, 5] = 0
        self.layer.check(module.run({"x": self.layer.x})["y"])

    def test_a_cut_or_foreign_file_is_an_error(self) -> None:
        whole = kiln.compile("model.onnx").read_bytes()
        for size in [*range(5, len(whole), 997), len(whole) - 1]:
            Path("cut.so").write_bytes(whole[:size])
            self.assertRaisesRegex(kiln.KilnError, "cut short", kiln.load, "cut.so")
        for path in ("model.onnx", BUILD / "bin/kiln"):
            self.assertRaisesRegex(kiln.KilnError, "not a shared Kiln module", kiln.load, path)
        self.assertRaises(FileNotFoundError, kiln.load, "absent.so")
        self.assertRaisesRegex(
            kiln.InputError, "-1 threads", kiln.load, kiln.compile("model.onnx"), threads=-1
        )

    @needs_x86
    def test_a_module_for_another_machine_is_unavailable(self) -> None:
        module = kiln.compile("model.onnx", arch="aarch64")
        self.assertRaisesRegex(kiln.UnavailableError, "is for aarch64", kiln.load, module)

    @needs_x86
    def test_a_module_of_format_one_runs(self) -> None:
        module = kiln.load(SOURCE / "test/formats/format1.module")
        [y] = module.run({module.inputs[0].name: np.float32([[1, 1], [2, 0]])}).values()
        self.assertEqual(y.tolist(), [[5, 0, 9], [2, 4, 6]])
