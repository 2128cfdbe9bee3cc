"""A NaN, an infinity or a no-data value changes the results that depend on it, and no others."""

import unittest
from typing import Any

import numpy as np
import onnx
from layers import SAME, Compiled, directly, filters, network
from workbench import noise, targets

BAD_VALUES = (np.nan, np.inf, -np.inf, 3.4e38, 1e7, -32768, -9999)
WINOGRAD = ["--force-impl", "winograd"]
CHECK = "generic.reduce"


def spoiled(x: Any, place: Any, value: float) -> Any:
    copy = x.copy()
    copy[place] = value
    return copy


class Outliers(unittest.TestCase):
    def check(self, model: onnx.ModelProto, run: Compiled, x: Any, *places: Any, bound: float = 1e-4) -> None:
        clean = directly(model, x)
        tolerance = bound * np.abs(clean).max()
        np.testing.assert_allclose(run(x), clean, rtol=0, atol=tolerance)
        for place in places:
            reached = np.isnan(directly(model, spoiled(x, place, np.nan)))
            self.assertTrue(reached.any() and not reached.all())
            for value in BAD_VALUES:
                with self.subTest(place=place, value=value, target=run.module.metadata["target"]):
                    got, wanted = run(spoiled(x, place, value)), directly(model, spoiled(x, place, value))
                    np.testing.assert_allclose(got[~reached], clean[~reached], rtol=0, atol=tolerance)
                    if not np.isfinite(value):
                        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(wanted))
                    elif abs(value) < 65504 or (bound <= 1e-4 and abs(value) < 1e30):
                        np.testing.assert_allclose(got, wanted, rtol=0, atol=bound * np.abs(wanted).max())

    def stack(self, x: Any) -> onnx.ModelProto:
        nodes = f"a = Conv{SAME}(x, u)  b = LeakyRelu(a)  c = Conv{SAME}(b, v)  y = Add(c, a)"
        return network(x, nodes, u=filters(16, x.shape[1]), v=filters(16, 16, seed=2))

    def test_winograd_on_every_target(self) -> None:
        x = noise(1, 4, 5, 6, 13)
        for target in targets():
            run = Compiled(self.stack(x), flags=WINOGRAD, **target)
            self.assertEqual(run.count("winograd"), 2)
            self.check(self.stack(x), run, x, np.s_[0, 1, 2, 3, 3])

    def test_regions_of_any_size_on_data_of_any_scale(self) -> None:
        x = noise(2, 16, 12, 12, 14)
        run = Compiled(self.stack(x))
        self.assertEqual(run.count("winograd"), 2)
        places = np.s_[1, 0, 7, 7, 7], np.s_[:, :, :5], np.s_[..., :10], np.s_[0, 3, ::7, ::7, ::7]
        for data in (x, x * np.float32(1e-3), x * (x > 1)):
            self.check(self.stack(x), run, data, *places)

    def test_a_no_data_value_among_zeros(self) -> None:
        x = np.zeros((1, 16, 12, 12, 12), np.float32)
        y = Compiled(self.stack(x))(spoiled(x, np.s_[0, 0, 2, 2, 2], -9999))
        self.assertFalse(y[:, :, 5:].any())

    def test_other_filters_strides_and_ways_to_store_them(self) -> None:
        for size, stride, flags in (
            ((5, 5), 1, []),
            ((7,), 1, []),
            ((4, 3), 2, []),
            ((3, 1, 3), 1, ["--plain-weights"]),
            ((2, 3), 1, []),
        ):
            x = noise(1, 6, *[17] * len(size))
            model = network(x, f"y = Conv<strides = {[stride] * len(size)}>(x, w)", w=filters(21, 6, *size))
            self.check(model, Compiled(model, flags=WINOGRAD + flags), x, (0, 2, *[7] * len(size)))

    def test_a_zero_weight_stops_a_finite_outlier(self) -> None:
        x, weight = noise(1, 16, 12, 12, 12), filters(16, 16)
        weight[:, :, 1, :, 1] = 0
        model = network(x, f"y = Conv{SAME}(x, w)", w=weight)
        got = Compiled(model, flags=WINOGRAD)(spoiled(x, np.s_[0, 0, 5, 5, 5], 1e30))
        np.testing.assert_allclose(got[:, :, 5, :, 5], directly(model, x)[:, :, 5, :, 5], atol=1e-4)

    def test_sixteen_bits(self) -> None:
        x = noise(1, 16, 6, 8, 12)
        for target in targets():
            run = Compiled(self.stack(x), precision="fp16", flags=WINOGRAD, **target)
            self.check(self.stack(x), run, x, np.s_[0, 1, 2, 3, 3], bound=1e-2)

    def test_forms_that_add_zero_taps(self) -> None:
        transposed = "y = ConvTranspose<strides = [2, 2, 2], pads = [1, 1, 1, 1, 1, 1], group = {}>(x, w)"
        for shape, nodes, weight in (
            ((1, 1, 6, 6, 32), f"y = Conv{SAME}(x, w)", filters(1, 1)),
            ((1, 2, 5, 5, 5), transposed.format(1), filters(2, 2)),
            ((1, 32, 5, 5, 5), transposed.format(1), filters(32, 16)),
            ((1, 8, 5, 5, 5), transposed.format(8), filters(8, 1)),
            ((1, 3, 32, 32), "y = Conv<strides = [2, 2]>(x, w)", filters(32, 3, 7, 7)),
        ):
            x = noise(*shape)
            model = network(x, nodes, w=weight)
            for target in targets():
                self.check(model, Compiled(model, **target), x, (0, 0, *[3] * (x.ndim - 2)))

    def test_an_output_that_no_input_reaches_stays_zero_after_a_norm(self) -> None:
        x = spoiled(noise(1, 4, 24, 24), np.s_[0, 0, 3, 3], np.nan)
        nodes = "a = InstanceNormalization(x, gain, gain)  y = ConvTranspose<strides = [3, 3]>(a, w)"
        model = network(x, nodes, gain=noise(4), w=filters(4, 4, 2, 2))
        np.testing.assert_array_equal(Compiled(model)(x), directly(model, x))

    def test_an_output_that_reads_only_padding_stays_zero_after_a_norm(self) -> None:
        x = spoiled(noise(1, 4, 24, 24), np.s_[0, 0, 3, 3], np.nan)
        weights = {"gain": noise(4), "w": filters(4, 4, 3, 3), "pads": np.int64([0, 0, 3, 0, 0, 0, 0, 3])}
        for nodes in (
            "y = Conv<pads = [3, 1, 1, 1]>(a, w)",
            "y = Conv<pads = [1, 1, 1, 3]>(a, w)",
            "b = Pad(a, pads)  c = Tanh(b)  y = Conv(c, w)",
            "b = Concat<axis = 3>(a, beside)  y = Conv(b, w)",
        ):
            nodes = f"a = InstanceNormalization(x, gain, gain)  {nodes}"
            model = network(x, nodes, beside=np.zeros((1, 4, 24, 3), np.float32), **weights)
            with self.subTest(nodes):
                wanted = directly(model, x)
                self.assertTrue((wanted == 0).any())
                np.testing.assert_array_equal(Compiled(model, flags=WINOGRAD)(x), wanted)

    def test_zero_taps_in_sixteen_bits(self) -> None:
        transposed = "y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(a, w)"
        x = noise(1, 32, 9, 9)
        model = network(x, f"a = Conv(x, u)  {transposed}", u=filters(32, 32, 1, 1), w=filters(32, 16, 3, 3))
        for target in targets():
            run = Compiled(model, precision="fp16", flags=["--max-weight-growth", "1"], **target)
            self.check(model, run, x, np.s_[0, 0, 3, 3], bound=1e-2)
            # Far from overflowing, but enough to take the digits of whatever shares a scale with it.
            apart = ~np.isnan(directly(model, spoiled(x, np.s_[0, 0, 3, 3], np.nan)))
            got, wanted = run(spoiled(x / 64, np.s_[0, 0, 3, 3], 4000)), directly(model, x / 64)
            np.testing.assert_allclose(got[apart], wanted[apart], rtol=0, atol=1e-2 * np.abs(wanted).max())

    def test_a_sparse_product_passes_on_what_a_dense_one_does(self) -> None:
        x, weight = noise(9, 100), noise(100, 70, seed=1)
        weight[np.arange(100) % 10 != 0] = 0
        model = network(x, "y = MatMul(x, w)", w=weight)
        for target in targets():
            run = Compiled(model, flags=["--force-impl", "bsr"], **target)
            self.check(model, run, x, np.s_[2, 1], np.s_[8, 10])

    def test_outliers_that_the_model_makes(self) -> None:
        x = np.abs(noise(1, 16, 10, 10, 10)) + 1
        x[0, 0, 2, 2, 2] = 0
        weights = {"w": filters(16, 16), "zero": np.zeros((), np.float32), "fill": np.float32([-1e7])}
        for nodes in ("a = Reciprocal(x)", "a = Log(x)", "m = Equal(x, zero)  a = Where(m, fill, x)"):
            model = network(x, f"{nodes}  y = Conv{SAME}(a, w)", **weights)
            got, wanted = Compiled(model, flags=WINOGRAD)(x), directly(model, x)
            np.testing.assert_allclose(got[:, :, 4:], wanted[:, :, 4:], atol=1e-4, err_msg=nodes)

    def test_a_norm_or_a_mean_over_the_volume_needs_no_check(self) -> None:
        x = noise(1, 16, 10, 10, 10)
        weights = {"w": filters(16, 16), "gain": noise(16)}
        for nodes in (
            f"b = InstanceNormalization(a, gain, gain)  c = Sigmoid(b)  y = Conv{SAME}(c, w)",
            f"b = Relu(a)  c = Conv{SAME}(b, w)  y = GlobalAveragePool(c)",
        ):
            model = network(x, f"a = Conv{SAME}(x, w)  {nodes}", **weights)
            run, unguarded = Compiled(model), Compiled(model, flags=["--disable-pass", "guard-products"])
            self.assertEqual((run.count("winograd"), run.count("")), (2, unguarded.count("")))

    def test_a_norm_of_each_frame_does(self) -> None:
        x = noise(1, 16, 8, 24, 24)
        nodes = f"""a = Conv{SAME}(x, w)  b = Transpose<perm = [0, 2, 1, 3, 4]>(a)  c = Reshape(b, frames)
            y = InstanceNormalization(c, gain, gain)"""
        model = network(x, nodes, w=filters(16, 16), frames=np.int64([8, 16, 24, 24]), gain=noise(16))
        y = Compiled(model, flags=WINOGRAD)(spoiled(x, np.s_[0, 0, 1, 5, 5], np.nan))
        np.testing.assert_allclose(y[3:], directly(model, x)[3:], atol=1e-4)

    def test_one_check_serves_a_stack_and_copies_no_weights(self) -> None:
        x = noise(1, 16, 12, 12, 12)
        guarded = Compiled(self.stack(x))
        unguarded = Compiled(self.stack(x), flags=["--disable-pass", "guard-products"])
        self.assertEqual(guarded.count(CHECK), guarded.count("") - unguarded.count(""))
        self.assertIn(guarded.count(CHECK), range(1, 5))
        sizes = [run.module.metadata["memory"]["weight_bytes"] for run in (guarded, unguarded)]
        self.assertLess(sizes[0], 1.03 * sizes[1])
        # Ordinary data takes the fast path, bit for bit.
        for data in (x, 280 + x, np.float32(255) * (x > 0), 1000 * np.clip(x, -1, 3), x * (x > 2)):
            np.testing.assert_array_equal(guarded(data), unguarded(data))
