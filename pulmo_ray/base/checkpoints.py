"""Read other people's weight files without running their code, and load them strictly."""

import argparse
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from pulmo_ray.base.errors import InputError, format_list

# Training checkpoints keep their arguments and learning rates beside the weights. These types are inert.
_SCALAR = np.float64(0).__reduce__()[0]
_INERT: list[Any] = [argparse.Namespace, np.dtype, np.dtypes.Float64DType, _SCALAR]
_INERT += [(_SCALAR, "numpy.core.multiarray.scalar")]
# TRIDENT's .pt files hold a NumPy array. Without the object dtype, an array can hold only numbers.
_REBUILD = np.zeros(0).__reduce__()[0]
_INERT += [np.ndarray, _REBUILD, (_REBUILD, "numpy.core.multiarray._reconstruct")]
_INERT += [np.dtypes.Float16DType, np.dtypes.Float32DType]


def unpickle(file: Path | IO[bytes]) -> Any:
    with torch.serialization.safe_globals(_INERT):
        return torch.load(file, map_location="cpu", weights_only=True)


def read_checkpoint(path: Path, *entries: str) -> dict[str, Tensor]:
    """The tensors in a file, from under the first of `entries` that it has."""
    try:
        state: Any = load_file(path) if path.suffix == ".safetensors" else unpickle(path)
        state = next((state[entry] for entry in entries if entry in state), state)
        return {key: value for key, value in state.items() if isinstance(value, Tensor)}
    except Exception as error:  # A damaged pickle raises anything.
        raise InputError(
            f"{path} cannot be read as plain weights ({type(error).__name__}). It is damaged, or holds Python objects."
        ) from error


def load_strictly(module: nn.Module, state: dict[str, Tensor], complaint: str) -> None:
    """Load weights into a module. Every tensor of `module` must come from `state`, and none may be left over."""
    own = module.state_dict()
    # Batch counters play no part in inference, and older files lack them.
    state = {key: torch.tensor(0) for key in own if key.endswith(".num_batches_tracked")} | state
    problems = {
        "missing": sorted(own.keys() - state.keys()),
        "unexpected": sorted(state.keys() - own.keys()),
        "of another shape": [key for key in own if key in state and own[key].shape != state[key].shape],
    }
    if found := [f"{kind}: {format_list(keys, 3)}" for kind, keys in problems.items() if keys]:
        raise InputError(f"{complaint}. Tensors {'; '.join(found)}.")
    module.load_state_dict({key: value.to(own[key].dtype) for key, value in state.items()}, assign=True)
