"""Caches that grow in place."""

from typing import Any

import numpy as np
import onnx
from workbench import Workbench, noise, parse

import kiln

APPENDING = """(float[b, 3, t, 8] past, float[b, s, 3, 8] x)
        => (float[b, 3, s, ?] y, float[b, 3, ?, 8] present) {
    fresh = Transpose <perm = [0, 2, 1, 3]> (x)
    present = Concat <axis = 2> (past, fresh)
    keys = Transpose <perm = [0, 1, 3, 2]> (present)
    y = MatMul(fresh, keys)
}"""


class Strided:
    """A NumPy view that reaches the module with its strides."""

    def __init__(self, array: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def run_on_views(module: kiln.Module, past: Any, x: Any, present: Any) -> Any:
    inputs: Any = {"past": Strided(past), "x": x}
    outputs: Any = {"present": Strided(present)}
    return module.run(inputs, outputs)["y"]


class Appending(Workbench):
    def setUp(self) -> None:
        super().setUp()
        self.module = kiln.load(kiln.compile(parse(APPENDING), "appending.so"))

    def check(self, y: Any, x: Any, present: Any) -> None:
        np.testing.assert_allclose(y, x.swapaxes(1, 2) @ present.swapaxes(2, 3), atol=1e-5)

    def test_a_decoder_outgrows_its_room_several_times(self) -> None:
        for batch in (1, 2):
            decoder, cache = kiln.Decoder(self.module), noise(batch, 3, 0, 8)
            for step, tokens in enumerate([5, *[1] * 70, 200, 1]):
                x = noise(batch, tokens, 3, 8, seed=step)
                results = decoder.run({"x": x} | ({} if step else {"past": cache}))
                cache = np.concatenate([cache, x.swapaxes(1, 2)], 2)
                self.assertEqual(list(results), ["y"])
                self.check(results["y"], x, cache)
                np.testing.assert_equal(decoder.caches["past"], cache)

    def test_a_decoder_survives_a_refusal_and_can_go_back(self) -> None:
        decoder, x, past = kiln.Decoder(self.module), noise(1, 1, 3, 8), noise(1, 3, 4, 8, seed=1)
        with self.assertRaisesRegex(kiln.InputError, "first run needs the cache 'past'"):
            decoder.run({"x": x})
        decoder.run({"x": x, "past": past})
        with self.assertRaisesRegex(kiln.InputError, "has shape"):
            decoder.run({"x": noise(2, 1, 3, 8)})
        decoder.run({"x": x, "past": decoder.caches["past"][:, :, :2]})
        np.testing.assert_equal(decoder.caches["past"], np.concatenate([past[:, :, :2], x.swapaxes(1, 2)], 2))

    def test_only_the_new_entries_are_written(self) -> None:
        room, x = noise(2, 3, 10, 8, seed=1), noise(2, 2, 3, 8)
        expected = room.copy()
        expected[:, :, 4:6] = x.swapaxes(1, 2)
        self.check(run_on_views(self.module, room[:, :, :4], x, room[:, :, :6]), x, expected[:, :, :6])
        np.testing.assert_equal(room, expected)

    def test_a_separate_past_is_copied(self) -> None:
        room, past, x = noise(2, 3, 10, 8), noise(2, 3, 4, 8, seed=1), noise(2, 1, 3, 8, seed=2)
        expected = np.concatenate([past, x.swapaxes(1, 2)], 2)
        self.check(run_on_views(self.module, past, x, room[:, :, :5]), x, expected)
        np.testing.assert_equal(room[:, :, :5], expected)
        np.testing.assert_equal(self.module.run({"past": past, "x": x})["present"], expected)

    def test_any_other_overlap_is_refused(self) -> None:
        room, x = noise(2, 3, 10, 8), noise(2, 1, 3, 8)
        dense = room.ravel()[: 2 * 3 * 4 * 8].reshape(2, 3, 4, 8)
        for past, present, words in (
            (dense, room[:, :, :5], "overlaps input 'past'"),
            (room[:, :, 1:5], room[:, :, :5], "has the strides"),
            (dense.copy(), room[:, :, ::2], "has the strides"),
        ):
            with self.assertRaisesRegex(kiln.InputError, words):
                run_on_views(self.module, past, x, present)

    def test_kernels_can_be_verified(self) -> None:
        onnx.save(parse(APPENDING), "appending.onnx")
        self.assertNotIn(
            "not compared", self.shell("kiln verify appending.onnx --kernels --dim t=5 --dim s=2")
        )


class Overwriting(Workbench):
    def test_a_cache_of_fixed_size(self) -> None:
        graph = """(float[6, 4] past, int64[1, 1] place, float[1, 4] x)
                => (float[6, 4] present, float[1, 4] y) {
            present = ScatterND(past, place, x)
            y = ReduceSum(present, axes)
        }"""
        decoder = kiln.Decoder(kiln.load(kiln.compile(parse(graph, axes=np.int64([0])), "fixed.so")))
        cache = noise(6, 4)
        for place in range(6):
            x = noise(1, 4, seed=place + 1)
            y = decoder.run({"place": np.int64([[place]]), "x": x} | ({} if place else {"past": cache}))["y"]
            cache[place] = x
            np.testing.assert_allclose(y[0], cache.sum(0), atol=1e-5)

    def test_a_refused_step_gives_up_a_cache_that_it_may_have_written(self) -> None:
        graph = """(float[8, 4] cache, int64[2, 1] at, float[2, 4] new) => (float[8, 4] y) {
            y = ScatterND(cache, at, new) }"""
        decoder = kiln.Decoder(kiln.load(kiln.compile(parse(graph), "scatter.so")))
        step = {"at": np.int64([[0], [1]]), "new": noise(2, 4)}
        decoder.run({"cache": np.zeros((8, 4), np.float32), **step})
        before = decoder.caches["cache"].copy()
        self.assertRaises(kiln.InputError, decoder.run, {**step, "new": noise(3, 4)})
        np.testing.assert_array_equal(decoder.caches["cache"], before)
        self.assertRaises(kiln.InputError, decoder.run, {"at": np.int64([[0], [99]]), "new": 7 * step["new"]})
        self.assertEqual(decoder.caches, {})
        self.assertRaisesRegex(kiln.InputError, "give it again", decoder.run, step)
        decoder.run({"cache": before, **step})
        np.testing.assert_array_equal(decoder.caches["cache"], before)

    def test_an_input_that_is_also_read_elsewhere_is_no_cache(self) -> None:
        graph = """(float[2, t] past, float[2, 1] x) => (float[2, ?] present, float[2, t] y) {
            present = Concat <axis = 1> (past, x)
            y = Neg(past)
        }"""
        with self.assertRaisesRegex(kiln.KilnError, "no output of this module continues"):
            kiln.Decoder(kiln.load(kiln.compile(parse(graph), "twice.so")))
