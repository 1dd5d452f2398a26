"""From a body to a loaded kernel, for each type of device. Only a back end knows which type it is."""

import torch

from .. import reasons
from ..errors import Unfusable
from .backend import Backend
from .cpu import CpuBackend
from .cuda import CudaBackend

BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "cuda": CudaBackend()}


def backend_of(device: torch.device) -> Backend:
    if device.type not in BACKENDS:
        raise Unfusable(reasons.UNSUPPORTED_DEVICE.format(device.type))
    return BACKENDS[device.type]


def streams_are_in_use() -> bool:
    for backend in BACKENDS.values():
        if backend.has_streams and backend.is_in_use():
            return True
    return False


def all_devices() -> list[torch.device]:
    return [device for backend in BACKENDS.values() for device in backend.devices()]
