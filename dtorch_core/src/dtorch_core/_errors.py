"""Every error that DTorch raises."""

from functools import cache


class DTorchError(RuntimeError):
    """The base of all DTorch errors. Like most of torch's errors it is a RuntimeError."""


class InputError(DTorchError, ValueError):
    """An argument has a shape, dtype or value that the call cannot take."""


class DimError(InputError, IndexError):
    """A dimension or an index is out of range, where torch raises IndexError."""


class PlacementError(InputError):
    """Placements or meshes do not fit the call, or `strict()` forbids what would mend them."""


class DeviceError(DTorchError):
    """A mesh names devices that are absent."""


class PluginError(DTorchError):
    """A pack is missing, clashes with another, or breaks the operator contract."""


class CaptureError(DTorchError):
    """A captured function does what no replay could, such as reading a tensor's value."""


class WorkerError(DTorchError):
    """A kernel failed on a device. It is raised where a value that depends on it is read.

    The kernel's exception is its `__cause__`. If that is an IndexError, ValueError, NotImplementedError or
    MemoryError, so is this error.
    """

    reported = False  # once the user has seen it, synchronize() does not raise it again
    noted_at = reported_at = 0  # by `time.monotonic_ns`


@cache
def _worker_error_type(kind: type[Exception]) -> type[WorkerError]:
    return type("WorkerError", (WorkerError, kind), {"__module__": WorkerError.__module__})


def worker_error(message: str, cause: BaseException | None) -> WorkerError:
    """Wrap a kernel's exception so that the `except` clause written for plain torch still matches."""
    kinds = (IndexError, ValueError, NotImplementedError, MemoryError)
    matching = [kind for kind in kinds if isinstance(cause, kind)]
    error = (_worker_error_type(matching[0]) if matching else WorkerError)(message)
    error.__cause__ = cause
    return error
