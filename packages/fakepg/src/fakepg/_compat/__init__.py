"""Every private name of torch and of Python, and every call that only Linux has."""

DEVICE_TYPES = ("cpu", "cuda")
