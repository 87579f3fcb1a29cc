"""Why a GPU cannot be used."""


class DeviceError(RuntimeError):
    """A GPU was asked for and cannot be used."""


class NoGpuError(DeviceError):
    """The machine shows no GPU at all."""
