"""From nnU-Net's plans to the file that `kiln compile --scan` reads. What has no equal there is refused."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from kiln._errors import CompileError

Json = dict[str, Any]
T = TypeVar("T")

_READERS = {
    "SimpleITKIO": {"reader": "itk"},
    "SimpleITKIOWithReorient": {"reader": "itk", "orientation": "RAS"},
    "NibabelIO": {"reader": "nibabel"},
    "NibabelIOWithReorient": {"reader": "nibabel", "orientation": "RAS"},
    "NaturalImage2DIO": {},
    "Tiff3DIO": {},
}

# Of the channel's intensities in training, and of whether the plans ask for a mask.
_NORMALIZATIONS: dict[str, Callable[[Json, bool], Json]] = {
    "CTNormalization": lambda seen, _: {
        "clip": [seen["percentile_00_5"], seen["percentile_99_5"]],
        "shift": seen["mean"],
        "scale": max(seen["std"], 1e-8),
    },
    "ZScoreNormalization": lambda _, is_masked: {"normalize": "masked_zscore" if is_masked else "zscore"},
    "RescaleTo01Normalization": lambda *_: {"normalize": "min_max"},
    "RGBTo01Normalization": lambda *_: {"scale": 255},
    "NoNormalization": lambda *_: {},
}


def _known(kind: str, name: Any, table: Mapping[Any, T]) -> T:
    if name not in table:
        raise CompileError(
            f"its plans name the {kind} {name!r}, and Kiln has only {', '.join(map(repr, table))}; "
            "keep nnU-Net's predictor, and give it kiln.torch.compile(predictor.network)"
        )
    return table[name]


def _thick_slices(given: Json, treats_them_alike: bool) -> Json:
    forced = given.get("force_separate_z")
    rule = "never" if treats_them_alike else "by_ratio" if forced is None else "always" if forced else "never"
    return {"thick_slices": rule, "ratio": given.get("separate_z_anisotropy_threshold", 3)}


def _scipy_resampling(given: Json, orders: tuple[int, ...]) -> Json:
    order = _known("resampling order", given.get("order", 3), {each: each for each in orders})
    is_alike = _known("order_z", given.get("order_z", 0), {0: False, 1: True} if order == 1 else {0: False})
    # Unlike the resampler for PyTorch, this one treats no slice apart unless the plans ask for it.
    return {"order": order, **_thick_slices({"force_separate_z": False} | given, is_alike)}


def _torch_resampling(given: Json, _: tuple[int, ...]) -> Json:
    order = _known("resampling mode", given.get("mode", "linear"), {"linear": 1})
    across = given.get("aniso_axis_mode", "nearest-exact")
    is_alike = _known("aniso_axis_mode", across, {"nearest-exact": False, "linear": True})
    return {"order": order, "library": "torch", **_thick_slices(given, is_alike)}


_RESAMPLERS: dict[str, Callable[[Json, tuple[int, ...]], Json]] = {
    "resample_data_or_seg_to_shape": _scipy_resampling,
    "resample_torch_fornnunet": _torch_resampling,
}


def _resampling(settings: Json, of: str, orders: tuple[int, ...]) -> Json:
    given = settings[f"resampling_fn_{of}_kwargs"]
    _known(f"is_seg for {of}", bool(given.get("is_seg")), {False: None})
    return _known("resampler", settings[f"resampling_fn_{of}"], _RESAMPLERS)(given, orders)


def describe_scans(plans: Any, configuration: Any, labels: Any) -> Json:
    """Takes a predictor's three managers."""
    if previous := configuration.previous_stage_name:
        raise CompileError(
            f"it is the second stage of a cascade, which also takes the labels of {previous}; "
            f"compile {previous} or 3d_fullres instead"
        )
    _known("preprocessor", configuration.preprocessor_name, {"DefaultPreprocessor": None})
    _known("label manager", type(labels).__name__, {"LabelManager": None})
    intensities = plans.foreground_intensity_properties_per_channel
    schemes = zip(configuration.normalization_schemes, configuration.use_mask_for_norm, strict=True)
    description = {
        "channels": [
            _known("normalization", name, _NORMALIZATIONS)(intensities.get(str(channel), {}), is_masked)
            for channel, (name, is_masked) in enumerate(schemes)
        ],
        "transpose": plans.transpose_forward,
        "labels": {name: values for name, values in labels.label_dict.items() if name != "ignore"},
        **_known("reader", plans.plans["image_reader_writer"], _READERS),
    }
    if labels.has_regions:
        description["regions"] = list(labels.regions_class_order)
    settings = configuration.configuration
    if {settings["resampling_fn_data"], settings["resampling_fn_probabilities"]} != {"no_resampling_hack"}:
        description["spacing"] = configuration.spacing
        description["to_network"] = _resampling(settings, "data", (0, 1, 3))
        description["to_scan"] = _resampling(settings, "probabilities", (0, 1))
    return description
