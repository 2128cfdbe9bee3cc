class KilnError(RuntimeError):
    """The base of Kiln's errors. As itself: a damaged module, or a failure of the device."""


class CompileError(KilnError):
    """The compiler refused the model or an option."""


class InputError(KilnError, ValueError):
    """A tensor or an option has the wrong name, shape, type, device or values. The module stays usable."""


class OutOfMemoryError(KilnError):
    """It has the name and the base of PyTorch's, by which MONAI and nnU-Net know to try again with less."""


class UnavailableError(KilnError):
    """This machine lacks the instructions, the driver, the device or the weights that a module needs."""
