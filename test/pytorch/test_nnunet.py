"""kiln.nnunet and kiln-segment against nnU-Net's own pipeline, from file to file."""

import json
import sys
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
import torch
from networks import TorchBench, write_nnunet_folder
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from scipy import ndimage
from workbench import noise

import kiln

CT = {"mean": 90.0, "std": 40.0, "percentile_00_5": 20.0, "percentile_99_5": 170.0}


def tissue(shape, seed=0):
    """Smooth, with steps that make a spline overshoot."""
    smooth = ndimage.gaussian_filter(noise(*shape, seed=seed), 1.5)
    return 100 + 30 * smooth / smooth.std() + 60 * (smooth > smooth.std())


def in_an_outline(values):
    """A ball with a hole and an open channel, amid zeros."""
    axes = np.meshgrid(*(np.linspace(-1.1, 1.3, n) for n in values.shape), indexing="ij")
    radius = sum(axis**2 for axis in axes)
    is_channel = (abs(axes[0] - 0.6) < 0.1) & (axes[1] > 0)
    return values * ((radius < 1) & (radius > 0.05) & ~is_channel)


def resamplers(name, **options):
    return {
        f"resampling_fn_{what}{part}": value
        for what in ("data", "seg", "probabilities")
        for part, value in (("", name), ("_kwargs", {"is_seg": what == "seg", **options}))
    }


class Pipelines(TorchBench):
    def write_scan(self, name, channels, spacing, turn=((0, 1), (1, 1), (2, 1))):
        """Axes are in NIfTI's order, (x, y, z)."""
        Path("images").mkdir(exist_ok=True)
        for number, values in enumerate(channels):
            image = nibabel.Nifti1Image(
                values.astype(np.float32), np.diag([*spacing, 1][: values.ndim] + [1] * (4 - values.ndim))
            )
            nibabel.save(
                image.as_reoriented(turn) if values.ndim == 3 else image, f"images/{name}_{number:04}.nii.gz"
            )

    def check(self, folds=None, **options):
        """Untrained networks have many near ties, so nnU-Net sums in f32 here, and not in f16."""
        kiln.segment("m.so", "images", "labels")
        predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False, **options)
        predictor.initialize_from_trained_model_folder("model", folds)
        for first in sorted(Path("images").glob("*_0000.nii.gz")):
            name = first.name.removesuffix("_0000.nii.gz")
            with self.subTest(name), mock.patch("torch.half", torch.float32):
                files = sorted(map(str, Path("images").glob(f"{name}_????.nii.gz")))
                scan, properties = predictor.plans_manager.image_reader_writer_class().read_images(files)
                predictor.predict_single_npy_array(scan, properties, None, "stock")
                expected, found = (nibabel.load(path) for path in ("stock.nii.gz", f"labels/{name}.nii.gz"))
                np.testing.assert_array_equal(found.affine, nibabel.load(first).affine)
                self.assertEqual(found.shape, expected.shape)
                self.assertGreater(len(np.unique(expected.dataobj)), 2)
                self.assertGreaterEqual(np.mean(np.equal(found.dataobj, expected.dataobj)), 0.9999)

    def test_a_ct_with_thick_and_thin_slices(self):
        write_nnunet_folder(
            "model",
            folds=1,
            configuration={"normalization_schemes": ["CTNormalization"], "spacing": [1.5, 1.2, 1.2]},
            plans={
                "image_reader_writer": "SimpleITKIO",
                "foreground_intensity_properties_per_channel": {"0": CT},
            },
        )
        self.shell(
            f"{sys.executable} -m kiln.nnunet model -o m.so --no-mirror --step-size 0.8 --typical-threads 2"
        )
        for name, shape, spacing in [
            ("thick", (44, 38, 13), (0.7, 0.7, 5)),
            ("thick_across_y", (40, 9, 37), (0.8, 3, 0.8)),
            ("thick_across_x", (18, 30, 31), (4.8, 0.9, 0.8)),
            ("two_thick", (50, 9, 11), (0.5, 3, 3)),
            ("ties", (30, 30, 20), (0.6, 0.6, 2.25)),
            ("thin", (60, 50, 110), (0.5, 0.6, 0.4)),
            ("coarse", (20, 15, 16), (2.9, 2.5, 2)),
            ("as_trained", (30, 20, 22), (1.2, 1.2, 1.5)),
            ("small", (9, 30, 6), (1, 1, 1)),
        ]:
            self.write_scan(name, [tissue(shape)], spacing)
        self.write_scan("bordered", [np.pad(tissue((30, 28, 20)), [(4, 0), (3, 7), (1, 2)])], (1, 0.9, 2))
        self.check(use_mirroring=False, tile_step_size=0.8)

    def test_mri_with_masks_regions_folds_and_mirrors_on_transposed_plans(self):
        write_nnunet_folder(
            "model",
            residual=True,
            configuration={
                "normalization_schemes": ["ZScoreNormalization"] * 2 + ["RescaleTo01Normalization"],
                "use_mask_for_norm": [True, False, False],
                "spacing": [3.3, 1, 0.9],
            },
            plans={
                "image_reader_writer": "NibabelIOWithReorient",
                "transpose_forward": [1, 2, 0],
                "transpose_backward": [2, 0, 1],
            },
            dataset={
                "labels": {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3},
                "regions_class_order": [1, 2, 3],
            },
            mirror=(0, 2),
        )
        kiln.nnunet.compile("model", "m.so")
        channels = [in_an_outline(tissue((34, 60, 30), seed)) for seed in range(3)]
        self.write_scan("even", channels, (1, 1.1, 1.2), turn=((2, -1), (0, 1), (1, -1)))
        self.write_scan("thick", channels, (0.8, 0.7, 2.9))
        self.check()

    def test_slices_with_old_plans(self):
        write_nnunet_folder(
            "model",
            folds=1,
            patch=(16, 24),
            old_plans=True,
            configuration={"spacing": [0.9, 1.3]},
            plans={
                "image_reader_writer": "SimpleITKIO",
                "transpose_forward": [2, 0, 1],
                "transpose_backward": [1, 2, 0],
            },
            mirror=(1,),
        )
        Path("model/fold_0").rename("model/fold_all")
        kiln.nnunet.compile("model", "m.so")
        self.write_scan("thick", [tissue((5, 50, 37))], (6, 0.8, 0.7))
        self.write_scan("even", [tissue((7, 20, 30))], (1, 1.5, 1.1))
        self.check(folds=["all"])

    def test_pytorchs_resampler(self):
        write_nnunet_folder(
            "model",
            configuration=resamplers("resample_torch_fornnunet", force_separate_z=None),
            plans={"image_reader_writer": "SimpleITKIOWithReorient"},
        )
        kiln.nnunet.compile("model", "m.so", folds=[1], mirror=False)
        self.write_scan("thick", [tissue((40, 30, 14))], (0.7, 0.9, 3), turn=((1, -1), (2, 1), (0, -1)))
        self.write_scan("even", [tissue((20, 30, 40))], (1.5, 0.9, 0.7))
        self.check(folds=[1], use_mirroring=False)


class Refusals(TorchBench):
    def test_what_kiln_lacks_is_named(self):
        for number, (configuration, cause) in enumerate(
            [
                ({"previous_stage": "3d_lowres"}, "cascade, which also takes the labels of 3d_lowres"),
                (resamplers("resample_by_magic"), "resampler 'resample_by_magic'"),
                (resamplers("resample_data_or_seg_to_shape", order=5), "resampling order 5"),
                ({"normalization_schemes": ["PetNormalization"]}, "normalization 'PetNormalization'"),
                ({"preprocessor_name": "Denoiser"}, "preprocessor 'Denoiser'"),
            ]
        ):
            with self.subTest(cause), self.assertRaisesRegex(kiln.CompileError, cause):
                write_nnunet_folder(f"model{number}", folds=1, configuration=configuration)
                kiln.nnunet.compile(f"model{number}", "m.so")

    def test_a_wrong_folder_or_option_is_named(self):
        write_nnunet_folder("model", folds=1)
        plans = Path("model/plans.json").read_text()
        for arguments, options, cause in [
            (("model/fold_0", "m.so"), {}, "no model/fold_0/plans.json"),
            (("model", "m.so"), {"folds": [0, 3]}, "no model/fold_3/checkpoint_final.pth"),
            (("model", "m.so"), {"step_size": 0}, "step size is 0"),
            (("model", "model/plans.json"), {}, "is an input"),
        ]:
            self.assertRaisesRegex(kiln.CompileError, cause, kiln.nnunet.compile, *arguments, **options)
        self.assertEqual(json.loads(Path("model/plans.json").read_text()), json.loads(plans))
        Path("model/fold_0/checkpoint_final.pth").write_bytes(b"cut")
        self.assertRaisesRegex(
            kiln.CompileError, "model: nnU-Net cannot load it", kiln.nnunet.compile, "model", "m.so"
        )
