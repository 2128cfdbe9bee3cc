"""Windows against MONAI's and nnU-Net's own inferers, and the examples in docs/segmentation.md."""

import copy
import json
import os
import re
import signal
import sys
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
                self.shell(f"set -e\nPATH={Path(sys.executable).parent}:$PATH\n{code}")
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

    def test_padding_modes(self):
        net, volume = small_network(2), torch.randn(2, 1, 7, 21)
        for mode, value in [("reflect", 0), ("replicate", 0), ("circular", 0), ("constant", -3)]:
            fast = kiln.torch.compile(
                net, window="monai", window_size=(16, 8), padding=mode, padding_value=value
            )
            expected = sliding_window_inference(volume, (16, 8), 4, net, padding_mode=mode, cval=value)
            self.assert_close(fast(volume), expected)

    def test_several_inputs_and_outputs_at_other_scales(self):
        class Heads(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.body = small_network(2)

            def forward(self, age, image, prior):
                y = self.body(age[:, :, None, None] * image) + prior
                finer = torch.nn.functional.interpolate(y[:, :2], scale_factor=(2, 3))
                return {"full": y, "half": torch.nn.functional.avg_pool2d(y, 2), "zoomed": finer}

        net, options = Heads().eval(), {"overlap": 0.4}
        fast = kiln.torch.compile(net, window="monai", window_size=(12, 8), blend="gaussian", **options)
        for shape in [(31, 13), (5, 40), (10, 3)]:
            age, both = torch.randn(2, 1), torch.randn(2, 5, *shape)
            found = fast(age, both[:, :1], both[:, 1:])
            for i in range(2):
                expected = sliding_window_inference(
                    both[i, None],
                    (12, 8),
                    1,
                    lambda x, age=age[i, None]: net(age, x[:, :1], x[:, 1:]),
                    mode="gaussian",
                    **options,
                )
                for name, scores in expected.items():
                    self.assert_close(found[name][i, None], scores)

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
        names = self.follow("Inside nnU-Net's predictor", folder="model", image=image, properties=properties)
        stock = self.stock_predictor()
        self.assertGreaterEqual(
            np.mean(names["segmentation"] == stock.predict_single_npy_array(image, properties)), 0.999
        )
        self.assert_close(
            names["predictor"].predict_logits_from_preprocessed_data(volume),
            stock.predict_logits_from_preprocessed_data(volume),
            1e-3,
        )
        self.assertEqual(self.commands.call_count, 2)  # Once for each fold.

        folds = [copy.deepcopy(stock.network).eval() for _ in stock.list_of_parameters]
        for fold, weights in zip(folds, stock.list_of_parameters, strict=True):
            fold.load_state_dict(weights)
        whole = kiln.torch.compile(
            folds[0], ensemble=folds[1:], window="nnunet", window_size=PATCH, mirror=(0, 1, 2)
        )
        self.check(whole(volume[None])[0], stock, volume)


class KillOneWorker(distributed.WorkerPlugin):
    """The first one that finishes a scan and then starts another."""

    def __init__(self, marker):
        self.marker, self.started = marker, 0

    def transition(self, key, start, finish, **_):
        self.started += finish == "executing" and key.startswith("segment")
        if self.started == 2 and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def labels_in(path):
    return np.asanyarray(nibabel.load(path).dataobj).T


class OneModule(Guide):
    def test_the_guide(self):
        write_nnunet_folder("model", folds=1, mirror=(0,))
        Path("images").mkdir()
        scans = [noise(20, 30, 40, seed=i) for i in range(6)]
        for i, scan in enumerate(scans):
            nibabel.save(
                nibabel.Nifti1Image(scan.T, np.diag([0.75, 0.75, 2.5, 1])), f"images/{i}_0000.nii.gz"
            )
        self.follow("From an nnU-Net folder")
        expected = [labels_in(f"labels/{i}.nii.gz") for i in range(6)]
        volumes = json.loads(Path("labels/5.volumes.json").read_text())
        self.assertEqual(volumes["organ2"]["voxels"], np.sum(expected[5] == 2))
        self.assertGreater(len(np.unique(expected)), 2)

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
                self.follow("A cohort on Dask", client=client)
            self.assertTrue(Path("killed").exists())
            np.testing.assert_array_equal([labels_in(f"cohort/{i}.nii.gz") for i in range(6)], expected)

        with self.subTest("C"):
            scans[0].tofile("ct.raw")
            self.follow("From C")
            np.testing.assert_array_equal(np.fromfile("labels.raw", np.uint8), expected[0].ravel())

    def test_any_network(self):
        net, ct = small_network(), (noise(60, 18, 20) * 500).astype(np.int16)
        nibabel.save(nibabel.Nifti1Image(ct.T, np.diag([1.5, 1.5, 3, 1])), "ct.nii.gz")
        self.follow("Any network as a segmenter", net=net, patch=PATCH)
        volume = torch.from_numpy(ct.clip(-1000, 1000) / np.float32(1000))[None, None]
        self.assert_same_labels(
            labels_in("labels.nii.gz"), sliding_window_inference(volume, PATCH, 4, net)[0]
        )
