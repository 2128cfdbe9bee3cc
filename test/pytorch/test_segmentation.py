"""Windows against MONAI's and nnU-Net's own inferers, and the examples in docs/segmentation.md."""

import os
import re
import signal
from pathlib import Path
from unittest import mock

import distributed
import nibabel
import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet
from networks import PATCH, TorchBench, small_network, write_nnunet_folder
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from workbench import SOURCE, noise

import kiln

# Larger than the window, equal to it, and thinner.
SHAPES = [(37, 25, 50), PATCH, (5, 41, 23)]


def phantom(shape):
    """Blocks of four tissues, each with an intensity of its own."""
    labels = torch.randint(4, [size // 5 + 1 for size in shape])
    for axis, size in enumerate(shape):
        labels = labels.index_select(axis, torch.arange(size) // 5)
    return (labels - 1.5 + 0.1 * torch.randn(shape))[None], labels


class Guide(TorchBench):
    def setUp(self):
        super().setUp()
        self.enterContext(torch.no_grad())

    def follow(self, heading, **names):
        """Runs the examples under a heading, and returns the Python names that they leave."""
        text = (SOURCE / "docs/segmentation.md").read_text()
        section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
        names["__name__"] = "__main__"
        for language, code in re.findall(r"```(\w+)\n(.*?)```", section, re.S):
            if language == "python":
                exec(code, names)
            elif language == "c":
                Path("segment.c").write_text(code)
            else:
                self.shell(f"set -e\n{code}")
        return names

    def assert_same_labels(self, labels, logits):
        expected = torch.as_tensor(logits).argmax(-len(PATCH) - 1)
        self.assertEqual(tuple(labels.shape), expected.shape)
        self.assertGreaterEqual((torch.as_tensor(labels) == expected).double().mean(), 0.9999)


class Monai(Guide):
    def test_defaults_overlaps_and_blends(self):
        for window, shapes, options, theirs in [
            (PATCH, SHAPES, {}, {}),
            (PATCH, SHAPES, {"overlap": 0.6, "blend": "gaussian"}, {"overlap": 0.6, "mode": "gaussian"}),
            (
                (15, 10),
                [(40, 31), (4, 70)],
                {"overlap": 0.9, "blend": "gaussian"},
                {"overlap": 0.9, "mode": "gaussian"},
            ),
        ]:
            net = small_network(len(window))
            fast = kiln.torch.compile(net, window="monai", window_size=window, **options)
            for shape in shapes:
                volume = torch.randn(2, 1, *shape)
                self.assert_close(fast(volume), sliding_window_inference(volume, window, 4, net, **theirs))
        self.assertEqual(self.commands.call_count, 3)

    def test_the_guide(self):
        net = UNet(3, 1, 4, channels=(8, 16), strides=(2,), num_res_units=1).eval()
        volume = MetaTensor(torch.randn(1, 1, *SHAPES[0]), affine=torch.diag(torch.tensor([2.0, 2, 3, 1])))
        names = self.follow("MONAI", net=net, patch=PATCH, volume=volume)
        expected = sliding_window_inference(volume, PATCH, 1, net, overlap=0.5, mode="gaussian")
        self.assert_close(names["logits"], expected)
        self.assert_same_labels(names["labels"].as_tensor(), expected.as_tensor())
        self.assertTrue(torch.equal(names["labels"].affine, volume.affine))


class NnUnet(Guide):
    def stock_predictor(self, **options):
        predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False, **options)
        predictor.initialize_from_trained_model_folder("model", use_folds=None)
        return predictor

    def check(self, logits, predictor, volume):
        """nnU-Net sums in fp16, and where its Gaussian is denormal that leaves a logit hardly a digit."""
        stock = predictor.predict_logits_from_preprocessed_data(volume)
        with mock.patch("torch.half", torch.float32):
            exact = predictor.predict_logits_from_preprocessed_data(volume)
        self.assertEqual((stock.dtype, exact.dtype), (torch.float16, torch.float32))
        torch.testing.assert_close(logits, exact, rtol=0, atol=1e-4)
        self.assert_same_labels(logits.argmax(0), exact)
        self.assertLess(((logits - stock) / logits).abs().median(), torch.finfo(torch.float16).eps)

    def test_steps_and_blends(self):
        write_nnunet_folder("model", folds=1)
        for options, theirs, shapes in [
            ({}, {}, [*SHAPES, (16 + 107, 16, 24), (16 + 115, 16, 24)]),
            ({"overlap": 0.2, "blend": "constant"}, {"tile_step_size": 0.8, "use_gaussian": False}, SHAPES),
        ]:
            predictor = self.stock_predictor(use_mirroring=False, **theirs)
            fast = kiln.torch.compile(predictor.network.eval(), window="nnunet", window_size=PATCH, **options)
            for shape in shapes:
                volume = torch.randn(1, *shape)
                self.check(fast(volume[None])[0], predictor, volume)

    def test_a_trained_network_gives_its_labels_despite_those_sums(self):
        write_nnunet_folder("model", folds=1)
        predictor = self.stock_predictor(use_mirroring=False)
        net = predictor.network
        optimizer = torch.optim.Adam(net.parameters(), 1e-2)
        with torch.enable_grad():
            for _ in range(150):
                ct, labels = phantom(PATCH)
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(net(ct[None]), labels[None]).backward()
                optimizer.step()
        ct, labels = phantom((70, 60, 90))
        fast = kiln.torch.compile(net.eval(), window="nnunet", window_size=PATCH, argmax=True)
        found = fast(ct[None])[0]
        self.assertGreater((found == labels).double().mean(), 0.9)
        self.assert_same_labels(found, predictor.predict_sliding_window_return_logits(ct))

    def test_the_guide(self):
        write_nnunet_folder("model")
        image, properties = noise(1, 21, 12, 30), {"spacing": [1.0, 1.0, 1.0]}
        volume = torch.from_numpy(image)
        names = self.follow("nnU-Net", folder="model", image=image, properties=properties, volume=volume)
        stock = self.stock_predictor()
        self.assertGreaterEqual(
            np.mean(names["segmentation"] == stock.predict_single_npy_array(image, properties)), 0.999
        )
        self.check(names["logits"], stock, volume)
        self.assertEqual(self.commands.call_count, 3)  # Each fold, and the ensemble.
        self.assert_close(
            names["predictor"].predict_logits_from_preprocessed_data(volume),
            stock.predict_logits_from_preprocessed_data(volume),
            1e-3,
        )
        self.assertEqual(self.commands.call_count, 3)


class KillOneWorker(distributed.WorkerPlugin):
    """The first one that finishes a scan and then starts another."""

    def __init__(self, marker):
        self.marker, self.started = marker, 0

    def transition(self, key, start, finish, **_):
        self.started += finish == "executing" and key.startswith("segment")
        if self.started == 2 and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


class OneModule(Guide):
    def test_the_guide(self):
        net = small_network()
        self.follow("Exporting", net=net, patch=PATCH)
        affine = np.diag([1.5, 1.5, 3, 1])
        scans = [Path(f"scans/{i}.nii.gz").absolute() for i in range(6)]
        scans[0].parent.mkdir()
        expected = []
        for i, scan in enumerate(scans):
            ct = (noise(20, 18 + i, 60, seed=i) * 500).astype(np.int16)
            nibabel.save(nibabel.Nifti1Image(ct, affine), scan)
            volume = torch.from_numpy(ct.clip(-1000, 1000) / np.float32(1000))[None, None]
            expected.append(sliding_window_inference(volume, PATCH, 4, net)[0])

        def check(path, logits):
            image = nibabel.load(path)
            np.testing.assert_array_equal(image.affine, affine)
            self.assertEqual(image.get_data_dtype(), np.uint8)
            self.assert_same_labels(np.asanyarray(image.dataobj), logits)

        with self.subTest("NIfTI"):
            Path("ct.nii.gz").write_bytes(scans[0].read_bytes())
            segment = self.follow("NIfTI")["segment"]
            check("labels.nii.gz", expected[0])

        with self.subTest("Dask"):
            cluster = distributed.LocalCluster(
                2,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            )
            with cluster, distributed.Client(cluster) as client:
                client.register_plugin(KillOneWorker(Path("killed").absolute()))
                self.follow("A cohort on Dask", client=client, segment=segment)
            self.assertTrue(Path("killed").exists())
            for scan, logits in zip(scans, expected, strict=True):
                check(f"labels/{scan.name}", logits)

        with self.subTest("C"):
            volume = noise(1, 1, 20, 30, 40)
            volume.tofile("ct.raw")
            self.follow("From C")
            labels = np.fromfile("labels.raw", np.uint8).reshape(1, 20, 30, 40)
            self.assert_same_labels(labels, sliding_window_inference(torch.from_numpy(volume), PATCH, 4, net))
