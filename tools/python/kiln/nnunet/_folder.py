"""Loads a trained-model folder as nnU-Net does, and compiles what it holds."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kiln import _compiler
from kiln._errors import CompileError, KilnError, UnavailableError
from kiln.nnunet._plans import describe_scans


def _folds_in(folder: Path, checkpoint: str) -> list[str]:
    """fold_all has seen every case, so nnU-Net leaves it out of an ensemble."""
    names = [path.parent.name.removeprefix("fold_") for path in folder.glob(f"fold_*/{checkpoint}")]
    return sorted(filter(str.isdigit, names), key=int) or [name for name in names if name == "all"]


def _files_of(folder: Path, folds: Sequence[str], checkpoint: str) -> list[Path]:
    files = [folder / "plans.json", folder / "dataset.json"]
    files += [folder / f"fold_{fold}" / checkpoint for fold in folds or ["0"]]
    for file in files:
        if not file.is_file():
            raise CompileError(
                f"there is no {file}; give the folder that holds plans.json and the folds, "
                "such as Dataset003_Liver/nnUNetTrainer__nnUNetPlans__3d_fullres"
            )
    return files


def _load(folder: Path, folds: Sequence[str], checkpoint: str) -> Any:
    try:
        import torch
        from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    except ImportError as error:
        raise UnavailableError(f"{error}; install Kiln with its extra, kiln[nnunet]") from error
    predictor = nnUNetPredictor(device=torch.device("cpu"), perform_everything_on_device=False)
    try:
        predictor.initialize_from_trained_model_folder(str(folder), folds, checkpoint)
    except Exception as error:
        raise CompileError(f"nnU-Net cannot load it: {type(error).__name__}: {error}") from error
    return predictor


def _export_folds(predictor: Any, channels: int, folder: Path) -> list[Path]:
    import torch

    from kiln.torch._export import export_network

    network = getattr(predictor.network, "_orig_mod", predictor.network).eval()  # Behind torch.compile.
    window = torch.zeros(1, channels, *predictor.configuration_manager.patch_size)
    models = [folder / f"fold{number}.onnx" for number in range(len(predictor.list_of_parameters))]
    for model, weights in zip(models, predictor.list_of_parameters, strict=True):
        network.load_state_dict(weights)
        export_network(network, window, model)
    return models


def compile(
    folder: _compiler.File,
    output: _compiler.File,
    *,
    folds: Sequence[int | str] | int | str | None = None,
    checkpoint: str = "checkpoint_final.pth",
    mirror: Sequence[int] | bool | None = None,
    step_size: float = 0.5,
    **options: Any,
) -> Path:
    """Writes a module from a scan and its spacing to labels, and returns its path.

    A checkpoint is a pickle, and loading it runs its code, so compile only a folder that you trust.

    folds: by default those present, or else "all".
    mirror: the axes to flip, or False for none. By default the checkpoint's.
    step_size: the greatest distance between windows, as a share of one.
    options: those of kiln.compile, such as target, arch and precision.
    """
    folder = Path(folder)
    if not 0 < step_size <= 1:
        raise CompileError(f"the step size is {step_size}, but must be above 0 and at most 1")
    if folds is None:
        folds = _folds_in(folder, checkpoint)
    names = [str(folds)] if isinstance(folds, int | str) else [str(fold) for fold in folds]
    for file in _files_of(folder, names, checkpoint):
        if Path(output).exists() and file.samefile(output):
            raise CompileError(f"{output} is an input; give the module another name")

    try:
        predictor = _load(folder, names, checkpoint)
        scans = describe_scans(
            predictor.plans_manager, predictor.configuration_manager, predictor.label_manager
        )
    except KilnError as error:
        raise type(error)(f"{folder}: {error}") from error
    if mirror is None or mirror is True:
        mirror = predictor.allowed_mirroring_axes

    with tempfile.TemporaryDirectory(prefix="kiln-") as scratch:
        first, *others = _export_folds(predictor, len(scans["channels"]), Path(scratch))
        del predictor
        description = Path(scratch, "scan.json")
        description.write_text(json.dumps(scans))
        windows: dict[str, Any] = {"window": "nnunet", "overlap": 1 - step_size, "mirror": mirror or ()}
        return _compiler.compile(first, output, scan=description, ensemble=others, **windows | options)
