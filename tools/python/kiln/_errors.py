class KilnError(Exception):
    """The base of Kiln's errors. As itself: a damaged module, no memory, or a failure of the device."""


class CompileError(KilnError):
    """The compiler refused the model or an option."""


class InputError(KilnError, ValueError):
    """A tensor or an option has the wrong name, shape, type, device or values. The module stays usable."""


class UnavailableError(KilnError):
    """This machine lacks the instructions, the driver, the device or the weights that a module needs."""
