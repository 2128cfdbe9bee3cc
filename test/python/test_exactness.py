"""What feeds an op that is not continuous is not disturbed, and what feeds no such op stays fast."""

import itertools
import unittest
from typing import Any

import numpy as np
from layers import SAME, Compiled, directly, filters, network
from workbench import noise, targets

SHAPE = (1, 16, 12, 12, 12)
CONSTANTS = {
    "ones": np.ones((16, 16, 3, 3, 3), np.float32),
    "w": filters(16, 16),
    "bias": noise(16),
    "zero": np.zeros((), np.float32),
    "one": np.ones((), np.float32),
    "tiny": np.array(1e-12, np.float32),
    "channels": np.int64([1]),
}


def box_mask() -> Any:
    mask = np.zeros(SHAPE, np.float32)
    mask[0, 0, 3:7, 4:8, 2:7] = 1
    return mask


class Exactness(unittest.TestCase):
    def test_a_conv_of_ones_over_a_mask(self) -> None:
        mask = box_mask()
        for result, nodes in (
            ("bool", "y = Greater(count, zero)"),
            ("int32", "y = Cast<to = 6>(count)"),
            ("float", "y = Ceil(count)"),
            ("float", "y = Sign(count)"),
            ("float", "y = Log(count)"),
            ("float", "y = Sqrt(count)"),
            ("float", f"sum = Conv{SAME}(x, w)  safe = Max(count, tiny)  y = Div(sum, safe)"),
            ("float", f"a = Conv{SAME}(x, w)  b = ReduceL2(a, channels)  c = Max(b, tiny)  y = Div(a, c)"),
            ("bool", f"more = Conv{SAME}(count, ones)  y = Equal(more, zero)"),
        ):
            model = network(mask, f"count = Conv{SAME}(x, ones)  {nodes}", result, **CONSTANTS)
            for precision in ("fp32", "fp16"):
                got = Compiled(model, precision=precision)(mask)
                np.testing.assert_allclose(got, directly(model, mask), atol=1e-5, err_msg=nodes)

    def test_a_pool_breaks_ties_as_the_model_says_on_every_target(self) -> None:
        x = np.full((1, 16, 6, 8, 8), 0.3, np.float32)
        nodes = """a = Conv(x, w)  b = Relu(a)
            c, y = MaxPool<kernel_shape = [2, 2, 2], strides = [2, 2, 2]>(b)"""
        model = network(x, nodes, "int64", **CONSTANTS)
        first = np.arange(16 * 4 * 6 * 6).reshape(1, 16, 4, 6, 6)[:, :, ::2, ::2, ::2]
        for target, precision in itertools.product(targets(), ("fp32", "fp16")):
            np.testing.assert_array_equal(Compiled(model, precision=precision, **target)(x), first)

    def test_an_argmax_along_a_flat_axis_takes_the_first(self) -> None:
        x = np.full((1, 16, 12, 12, 18), 0.3, np.float32)
        model = network(x, "a = Conv(x, w)  y = ArgMax<axis = 4>(a)", "int64", **CONSTANTS)
        self.assertFalse(Compiled(model)(x).any())

    def test_the_demand_crosses_a_loop(self) -> None:
        body = f"""trip (int64 i, bool c, float{list(SHAPE)} a) => (bool d, float{list(SHAPE)} b) {{
            d = Identity(c)  b = Conv{SAME}(a, ones) }}"""
        nodes = f"grown = Loop<body = {body}>(trips, go, x)  y = Greater(grown, zero)"
        model = network(box_mask(), nodes, "bool", trips=np.array(2), go=np.array(True), **CONSTANTS)
        np.testing.assert_array_equal(Compiled(model)(box_mask()), directly(model, box_mask()))

    def test_denormals_reach_a_logarithm(self) -> None:
        x = np.full((8, 32), -90, np.float32)
        weights = {"w": np.ones((32, 32), np.float32)}
        model = network(x, "a = Exp(x)  b = MatMul(a, w)  c = MatMul(b, w)  y = Log(c)", **weights)
        for target, precision in itertools.product(targets(), ("fp32", "fp16")):
            got = Compiled(model, precision=precision, **target)(x)
            np.testing.assert_allclose(got, -90 + np.log(32 * 32), rtol=1e-5)

    def test_continuous_ops_and_a_closing_argmax_keep_winograd(self) -> None:
        x = noise(*SHAPE)
        activations = ("LeakyRelu", "Elu", "Sigmoid", "Gelu", "Mish", "Softsign")
        grid = "b = Slice(a, start, three, channels)  c = Transpose<perm = [0, 2, 3, 4, 1]>(b)"
        for result, nodes in (
            *(("float", f"y = {op}(a)") for op in activations),
            ("float", "b = Exp(a)  c = Add(b, one)  y = Div(a, c)"),
            ("float", "y = InstanceNormalization(a, bias, bias)"),
            ("float", "b = ReduceL2(a, channels)  c = Max(b, tiny)  y = Div(a, c)"),
            ("float", "b = IsNaN(a)  y = Where(b, zero, a)"),
            ("float", f"{grid}  y = GridSample(x, c)"),
            ("int64", "b = Softmax<axis = 1>(a)  y = ArgMax<axis = 1>(b)"),
            ("int64", "b = Transpose<perm = [0, 2, 3, 4, 1]>(a)  y = ArgMax<axis = 4>(b)"),
        ):
            weights = {"start": np.int64([0]), "three": np.int64([3]), **CONSTANTS}
            model = network(x, f"a = Conv{SAME}(x, w, bias)  {nodes}", result, **weights)
            self.assertEqual(Compiled(model).count("winograd"), 1, nodes)

    def test_a_norm_of_a_constant_is_zero(self) -> None:
        for shape, nodes in (
            ((1, 4, 768), "y = LayerNormalization<epsilon = 1e-12>(x, long)"),
            ((2, 6, 7, 9), "y = InstanceNormalization(x, gain, shift)"),
            ((1, 6, 13, 15, 17), "y = InstanceNormalization<epsilon = 1e-12>(x, gain, shift)"),
            ((1, 6, 13, 15, 17), "y = GroupNormalization<num_groups = 2, epsilon = 1e-12>(x, gain, shift)"),
            ((2, 6, 25, 27), "y = MeanVarianceNormalization(x)"),
        ):
            weights = {"long": noise(768), "gain": noise(6), "shift": np.zeros(6, np.float32)}
            for target in targets():
                run = Compiled(network(noise(*shape), nodes, **weights), **target)
                for level in (3.3, 1000.1, -32768.7):
                    with self.subTest(nodes, level=level, **target):
                        np.testing.assert_allclose(run(np.full(shape, level, np.float32)), 0, atol=1e-5)

    def test_sines_of_large_values(self) -> None:
        x = np.ldexp(noise(400), np.arange(400) % 126).astype(np.float32)
        for target, (op, function) in itertools.product(targets(), (("Sin", np.sin), ("Tan", np.tan))):
            got = Compiled(network(x, f"y = {op}(x)"), **target)(x)
            np.testing.assert_allclose(got, function(x.astype(np.float64)), rtol=1e-5)
