"""`--scan` on every target, and its file. test/pytorch holds the labels against nnU-Net's own."""

import json
from pathlib import Path

import numpy as np
import onnx
from workbench import Workbench, noise, parse, targets

import kiln

LEVELS = np.linspace(-2, 2, 9, dtype=np.float32)


def nearest_level(window, channels=1):
    """Labels a voxel with the level that the sum of its channels is nearest to."""
    sizes, ones = ", ".join(map(str, window)), [1] * len(window)
    return parse(
        f"(float[1, {channels}, {sizes}] x) => (float[1, 9, {sizes}] y) {{ y = Conv(x, w, b) }}",
        w=np.repeat(LEVELS[:, None], channels, 1).reshape(9, channels, *ones),
        b=-(LEVELS**2) / 2,
    )


def levels_of(values):
    return np.abs(values[..., None] - LEVELS).argmin(-1)


def compiled(model, description, **options):
    Path("scan.json").write_text(json.dumps(description))
    module = kiln.load(kiln.compile(model, "m.so", window="nnunet", scan="scan.json", **options))
    return lambda scan, *spacing: module.run({"scan": scan, "spacing": np.float64(spacing)})["labels"]


class Results(Workbench):
    def test_every_target_gives_the_same_labels(self):
        scan = np.pad(noise(2, 9, 14, 19), [(0, 0), (1, 0), (2, 3), (0, 2)])
        scan[:, :, :6, :5] = scan[:, 4, 9, 9] = 0
        description = {
            "channels": [{"normalize": "masked_zscore"}, {"clip": [-1, 1], "scale": 2}],
            "spacing": [1, 1.3, 0.8],
            "transpose": [1, 2, 0],
        }
        results = []
        for target in targets():
            segment = compiled(nearest_level((8, 12, 8), channels=2), description, **target)
            results.append([segment(scan, *spacing) for spacing in [(1.5, 1, 0.7), (0.5, 2.2, 0.6)]])
        self.assertGreater(len(np.unique(results[0])), 6)
        for result in results[1:]:
            self.assertGreaterEqual(np.mean(np.equal(result, results[0])), 0.9995)

    def test_slabs_join_along_any_axis(self):
        """Twice as fine and back is the filter [1, 6, 1] / 8 along each axis."""
        description = {"channels": [{}], "spacing": [1, 1, 1], "to_network": {"order": 1}, "crop": False}
        segment = compiled(nearest_level((8, 8, 16)), description)
        for shape in [(45, 5, 9), (3, 30, 11), (5, 4, 70), (1, 1, 1), (4, 4, 8)]:
            with self.subTest(shape=shape):
                expected = scan = 2 * noise(1, *shape)
                for axis in (1, 2, 3):
                    index = np.arange(scan.shape[axis])
                    before, after = (expected.take(index + step, axis, mode="clip") for step in (-1, 1))
                    expected = (before + 6 * expected + after) / 8
                np.testing.assert_array_equal(segment(scan, 2, 2, 2), levels_of(expected[0]))

    def test_the_border_of_zeros_gets_no_label_and_bad_values_are_named(self):
        segment = compiled(nearest_level((8, 8)), {"channels": [{"shift": -1}]})
        scan = np.pad(noise(1, 3, 20, 9), [(0, 0), (2, 1), (0, 4), (3, 3)])
        np.testing.assert_array_equal(segment(scan, 1, 1, 1), levels_of(scan[0] + 1) * (scan[0] != 0))
        np.testing.assert_array_equal(segment(scan * 0, 1, 1, 1), levels_of(scan[0] * 0 + 1))
        for spacing in (0, -1, np.nan, np.inf):
            self.assertRaisesRegex(kiln.KilnError, "spacings must be a finite", segment, scan, 1, spacing, 1)
        for value in (np.nan, -np.inf):
            scan[0, 3, 4, 5] = value
            self.assertRaisesRegex(kiln.KilnError, "a NaN or an infinity", segment, scan, 1, 1, 1)

    def test_the_network_keeps_its_winograd_and_its_steps_show_in_the_dump(self):
        model = parse(
            "(float[1, 1, 32, 32, 32] x) => (float[1, 3, 32, 32, 32] y) {"
            "  a = Conv<pads = [1, 1, 1, 1, 1, 1]>(x, u)"
            "  b = Relu(a)  c = Conv<pads = [1, 1, 1, 1, 1, 1]>(b, v)  d = Relu(c)  y = Conv(d, w) }",
            u=noise(32, 1, 3, 3, 3),
            v=noise(32, 32, 3, 3, 3),
            w=noise(3, 32, 1, 1, 1),
        )
        onnx.save(model, "net.onnx")
        for labels in ({}, {"regions": [1, 2, 300]}):
            description = {"channels": [{"normalize": "masked_zscore"}], "spacing": [1, 1, 1], **labels}
            Path("scan.json").write_text(json.dumps(description))
            graph = self.shell("kiln compile net.onnx --window nnunet --scan scan.json --stop-after fuse")
            for op in ("winograd_conv", "resample", "flood"):
                self.assertIn(f" {op}", graph)


class Refusals(Workbench):
    def test_each_fault_in_the_file_is_named(self):
        onnx.save(nearest_level((8, 8)), "net.onnx")
        for text, cause in [
            ("{", "not JSON"),
            ("[]", "expected an object"),
            ("{}", 'lacks "channels"'),
            ('{"channels": [{}], "spaceing": [1, 1]}', "did you mean 'spacing'"),
            ('{"channels": [{}, {}]}', "lists 2, but the model takes 1"),
            ('{"channels": [{"scale": 0}]}', '"scale": expected a number above zero'),
            ('{"channels": [{"clip": [2, 1]}]}', "[lowest, highest]"),
            ('{"channels": [{"normalize": "zscore", "shift": 1}]}', "leave those out"),
            ('{"channels": [{}], "spacing": [1, 1, 1]}', "has 3 axes"),
            ('{"channels": [{}], "transpose": [0, 1, 1]}', "in some order"),
            ('{"channels": [{}], "to_scan": {"order": 3}}', "expected 0 or 1"),
            ('{"channels": [{}], "regions": [1, 2]}', "lists 2, but the model scores 9"),
            ('{"channels": [{}], "labels": {"liver": -1}}', "a whole number"),
            ('{"channels": [{}], "reader": "vtk"}', '"itk" or "nibabel"'),
        ]:
            with self.subTest(text):
                Path("scan.json").write_text(text)
                self.assert_refused("kiln compile net.onnx --window nnunet --scan scan.json", cause)
