"""Telling "cuDNN has no plan for this" from "cuDNN is broken", which its frontend raises as the same types."""

from minidl.devices.cuda.libraries import broken
from minidl.support.errors import DeviceMemoryError

# The frontend quotes the status that cuDNN returned.
_BROKEN = ("SUBLIBRARY", "libcudart")
_OUT_OF_MEMORY = ("ALLOCATION_FAILED", "ALLOC_FAILED", "OUT_OF_MEMORY", "cudaErrorMemoryAllocation")
_DECLINES = ("CUDNN_STATUS_NOT_SUPPORTED", "CUDNN_STATUS_BAD_PARAM")


def decline_reason(error: Exception, not_supported: type[Exception]) -> str:
    """Why cuDNN declines a problem or a plan. An error that means anything else is raised as what it means.

    `not_supported` is the frontend's own type for a decline. It raises a ValueError for a plan that was ruled out.
    """
    message = " ".join(str(error).split())
    if any(word in message for word in _OUT_OF_MEMORY):
        raise DeviceMemoryError(
            "cuDNN is out of memory. Use a smaller batch, or stop other programs that use the GPU."
        ) from error
    declines = isinstance(error, not_supported | ValueError) or any(word in message for word in _DECLINES)
    if not declines or any(word in message for word in _BROKEN):
        raise broken("cuDNN", error) from error
    return f"{message:.300}"
