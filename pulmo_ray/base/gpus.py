"""Whether this machine's GPU can really be used. Being listed is not enough: the driver or the card may be too old."""

import ctypes

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.log import log

NO_GPU = "--device cuda: this machine has no GPU that can be used. Run `pulmo doctor`."
_NEEDS = "This torch needs the driver and card of its CUDA version: for CUDA 13, driver 580 and a T4 or newer."


def has_nvidia_driver() -> bool:
    """Tell without the seconds that importing torch takes."""
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


def try_gpu(index: int = 0) -> tuple[str, float]:
    """Run a small kernel. Return why that fails, or else nothing and the card's memory in bytes."""
    import torch

    try:
        square = torch.ones(8, 8, device=f"cuda:{index}")
        (square @ square).sum().item()
    except (RuntimeError, AssertionError) as error:
        return f"{str(error).strip().splitlines()[0].rstrip('.')}. {_NEEDS}", 0
    return "", torch.cuda.get_device_properties(index).total_memory


def settle_device(asked: str, problem: str) -> str:
    """Choose the device, given that there is a GPU and what is wrong with it."""
    if not problem:
        return "cuda"
    if asked == "cuda":
        raise InputError(f"--device cuda: the GPU cannot be used: {problem}")
    log.warning(f"The GPU cannot be used, so the work is done on CPUs: {problem}")
    return "cpu"


def usable_device(asked: str) -> str:
    """Choose the device for work in this process."""
    if asked == "cpu" or not has_nvidia_driver():
        gpus = 0
    else:
        import torch

        gpus = torch.cuda.device_count()
    if asked == "cuda" and not gpus:
        raise InputError(NO_GPU)
    return settle_device(asked, try_gpu()[0]) if gpus else "cpu"
