"""The errors that a user can cause. Each says where, what was expected, what came, and the way out."""


class MinidlError(Exception):
    """The base of every error that minidl raises on purpose. `where` names the layer in which it arose, or is None."""

    where: str | None = None  # The innermost layer that the error passes through sets this.

    def __str__(self) -> str:
        message = super().__str__()
        return f"{self.where}: {message}" if self.where else message


class ArgumentError(MinidlError, ValueError):
    """An argument or a setting has a value that makes no sense."""


class ShapeError(MinidlError, ValueError):
    """Shapes do not fit each other or the op."""


class DTypeError(MinidlError, TypeError):
    """An element type is unsupported, or does not fit the op."""


class DeviceError(MinidlError):
    """A device is missing, cannot meet a request, or is not the one that the other operands are on."""


class UnavailableError(DeviceError):
    """There is no such device, or it has no way to run a problem. Nothing is broken, so another way may be tried."""


class UnusedGpuError(UnavailableError):
    """There is a GPU, but it is too old, or minidl's packages for it are not installed."""


class LibraryError(DeviceError):
    """A driver or a library is installed but does not work. It is never taken as a reason to try something slower."""


class DeviceMemoryError(DeviceError, MemoryError):
    """A device has too little free memory."""

    least_limit = 0  # If a compiled function cannot be made to fit, this is the memory limit that would do.


class StateError(MinidlError):
    """A call came at the wrong moment, such as `backward` with no `forward` before it."""


class UnbuiltError(StateError, AttributeError):
    """A layer was asked for a Variable before its first input."""


class TorchNameError(MinidlError, AttributeError):
    """A name of PyTorch's was used, for which minidl has another way."""


class TraceError(MinidlError):
    """A compiled function did something that cannot be replayed."""

    # These tell the compiler whether tracing in another way could succeed.
    wanted_inputs: frozenset[int] = frozenset()  # The values of the floats at these positions were asked for.
    perhaps_not_run = False  # The line at fault may be on a branch that was not taken.


class FileError(MinidlError):
    """A file is missing, damaged, or not what was expected."""


class FileInUseError(FileError):
    """A file cannot be replaced while another program has it open, as on Windows."""


class NaNError(MinidlError, FloatingPointError):
    """An op has made a NaN under `debug_nans`."""


class GradientError(MinidlError):
    """A derived gradient disagrees with finite differences."""


class MissingExtraError(MinidlError, ModuleNotFoundError):
    """A part of minidl was imported without the packages of its extra."""
