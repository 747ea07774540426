"""The GPU architectures to compile for."""

import ctypes
import os
import re
from functools import cache

_OLDEST = 80
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


def target_archs() -> tuple[int, ...]:
    """Those of KERNRT_CUDA_ARCHS, or else of the GPUs present, in order. Empty means the CPU alone."""
    setting = os.environ.get("KERNRT_CUDA_ARCHS")
    archs = _present() if setting is None else _parse(setting)
    return tuple(sorted({arch for arch in archs if arch >= _OLDEST}))


def arch_names(archs: tuple[int, ...]) -> str:
    return " ".join(f"sm_{arch}" for arch in archs)


def runs_on(built: int, gpu: int) -> bool:
    """Machine code runs on later minor versions of its own major version."""
    return built // 10 == gpu // 10 and built <= gpu


def _parse(setting: str) -> list[int]:
    archs = []
    for word in re.split(r"[ ,;]+", setting):
        number = "90" if word in ("90a", "9.0a") else word.replace(".", "")
        if number in ("", "none"):
            continue
        if not re.fullmatch(r"[0-9]{2,3}", number) or int(number) < _OLDEST:
            raise ValueError(
                f'KERNRT_CUDA_ARCHS holds {word!r}, expected numbers from 80 up, as in "80;90", or none'
            )
        archs.append(int(number))
    return archs


@cache
def _present() -> list[int]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    # Starting the driver is the last resort: it is slow, and a child forked afterwards cannot use CUDA.
    return _ask_driver(driver) or _ask_nvml() or (_ask_driver(driver) if driver.cuInit(0) == 0 else [])


def _ask_driver(driver: ctypes.CDLL) -> list[int]:
    """Empty until something has started the driver."""
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    if driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    return [
        10 * major.value + minor.value
        for index in range(count.value)
        if driver.cuDeviceGet(ctypes.byref(device), index) == 0
        and driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device) == 0
        and driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device) == 0
    ]


def _ask_nvml() -> list[int]:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return []
    if nvml.nvmlInit_v2() != 0:
        return []
    count, device, major, minor = ctypes.c_uint(), ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    archs = [
        10 * major.value + minor.value
        for index in range(count.value)
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)) == 0
        and nvml.nvmlDeviceGetCudaComputeCapability(device, ctypes.byref(major), ctypes.byref(minor)) == 0
    ]
    nvml.nvmlShutdown()
    return archs
