from minidl.core.errors import DeviceError


def count():
    raise DeviceError("no GPU")


def open_device(index):
    raise DeviceError("no GPU")
