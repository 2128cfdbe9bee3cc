"""Compiles by running the `kiln` command, so that LLVM and Protobuf stay out of this process."""

import hashlib
import importlib.machinery
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from kiln._errors import CompileError, UnavailableError

File: TypeAlias = str | os.PathLike[str]


@runtime_checkable
class ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...


def find_program(name: str = "kiln") -> Path:
    package = Path(__file__).resolve().parent
    # In a wheel, and from PREFIX/lib/python3/dist-packages.
    for program in (package / "bin" / name, package / "../../../../bin" / name):
        if program.is_file():
            return program
    if found := shutil.which(name):
        return Path(found)
    raise UnavailableError(
        f"the `{name}` command is not installed; put it on PATH (it runs on Linux and WSL)"
    )


def _run(words: Sequence[str]) -> None:
    result = subprocess.run([find_program(), "compile", *words], stderr=subprocess.PIPE)
    messages = result.stderr.decode(errors="replace").strip()
    if result.returncode != 0:
        raise CompileError(messages.removeprefix("error: ") or f"kiln ended with status {result.returncode}")
    for line in messages.splitlines():
        if line.startswith("warning: "):
            warnings.warn(line.removeprefix("warning: "), stacklevel=3)


def _warn_of_hidden_package(module: Path) -> None:
    """The command warns of a script beside the module. Only Python knows of installed packages."""
    folders = [Path(entry).resolve() for entry in sys.path]
    own = module.resolve().parent
    if module.suffix != ".so" or not module.stem.isidentifier() or own not in folders:
        return
    later = [str(folder) for folder in folders[folders.index(own) :] if folder != own]
    hidden = importlib.machinery.PathFinder.find_spec(module.stem, later)
    if hidden is not None and hidden.origin is not None:
        advice = "give the module another name or folder"
        warnings.warn(f"Python will import {module} in place of {hidden.origin}; {advice}", stacklevel=3)


def _default_output(source: Path, words: Sequence[str], constants: Mapping[str, ArrayLike]) -> Path:
    """A name that no other file or options lead to, and that is no Python identifier, so hides no module."""
    digest = hashlib.sha256(repr([str(source.resolve()), *words]).encode())
    for name, value in constants.items():
        array = np.asarray(value)
        digest.update(repr([name, array.dtype, array.shape]).encode() + array.tobytes())
    is_firmware = any(word.endswith("cortex-m7") for word in words)
    is_for_windows = re.search(r"--os[= ]windows|-mtriple=\S*(windows|win32|mingw)", " ".join(words))
    extension = ".a" if is_firmware else ".dll" if is_for_windows else ".so"
    return Path(f"{source.stem}-{digest.hexdigest()[:12]}{extension}")


def compile(
    model: File | bytes | ModelProto,
    output: File | None = None,
    *,
    target: str | None = None,
    arch: str | None = None,
    precision: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int | tuple[int, int, int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    tuning_records: File | None = None,
    window: str | None = None,
    overlap: float | None = None,
    blend: str | None = None,
    mirror: Sequence[int] = (),
    ensemble: Sequence[File] = (),
    argmax: bool = False,
    padding: str | None = None,
    padding_value: float | None = None,
    scan: File | None = None,
    flags: Sequence[str] = (),
) -> Path:
    """Writes a module and its header as `kiln compile` does, and returns the module's path.

    model: an ONNX file, its bytes, or an onnx.ModelProto.
    output: by default NAME-HASH.so in the working folder, with a hash of the file's path and the options.
        A name that ends in .dll compiles for Windows.
    dims: for each symbol a size, or its least, typical and greatest.
    window: "nnunet" or "monai", to slide the model over a volume. See docs/segmentation.md for it and for
        overlap, blend, mirror, ensemble, argmax, padding, padding_value and scan.
    flags: any other words for the command, such as ["-O", "2"].
    """
    if not isinstance(model, str | os.PathLike | bytes | bytearray | memoryview | ModelProto):
        raise CompileError(
            f"cannot compile a {type(model).__name__}; give an ONNX file, its bytes or an onnx.ModelProto "
            "(for a PyTorch module, torch.onnx.export makes one, or use kiln.torch.compile)"
        )
    options = {"target": target, "arch": arch, "precision": precision, "tuning-records": tuning_records}
    words = [f"--{name}={os.fspath(value)}" for name, value in options.items() if value]
    windows = {
        "window": window,
        "overlap": overlap,
        "blend": blend,
        "mirror": ",".join(map(str, mirror)) or None,
        "padding": padding,
        "padding-value": padding_value,
        "scan": None if scan is None else os.fspath(scan),
    }
    words += [f"--{name}={value}" for name, value in windows.items() if value is not None]
    words += [f"--ensemble={os.fspath(member)}" for member in ensemble] + ["--argmax"] * argmax
    for name, shape in (input_shapes or {}).items():
        words.append(f"--input-shape={name}={'x'.join(map(str, shape))}")
    for name, sizes in (dims or {}).items():
        words.append(f"--dim={name}={':'.join(map(str, np.atleast_1d(sizes)))}")

    if output is not None:
        module = Path(output)
    elif isinstance(model, str | os.PathLike):
        module = _default_output(Path(model), [*words, *flags], constants or {})
    else:
        raise CompileError("a model in memory has no name; give an output, such as 'model.kiln.so'")

    with tempfile.TemporaryDirectory(prefix="kiln-") as scratch:
        for index, (name, value) in enumerate((constants or {}).items()):
            np.save(f"{scratch}/{index}.npy", np.asarray(value, order="C"))
            words.append(f"--const={name}={scratch}/{index}.npy")
        if isinstance(model, str | os.PathLike):
            source = Path(model)
        else:
            source = Path(scratch, "model.onnx")
            source.write_bytes(model.SerializeToString() if isinstance(model, ModelProto) else model)
        _run([*words, *flags, f"--output={module}", "--", str(source)])
    _warn_of_hidden_package(module)
    return module
