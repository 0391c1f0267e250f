"""Encoders that are built by other people's code: a user's plug-in, and CONCH.

Each is built and tried once where the command runs, and then travels to the workers whole.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pulmo_ray.base import plug_ins
from pulmo_ray.base.errors import InputError, PulmoError, suggest
from pulmo_ray.base.hub_code import hub_model
from pulmo_ray.base.records import Transform
from pulmo_ray.encoders.catalogue import EncoderSpec
from pulmo_ray.encoders.weights import hash_tensors

_SETTINGS = [*Transform.model_fields, "tile_um"]


@dataclass(frozen=True)
class Built:
    spec: EncoderSpec
    digest: str
    module: bytes


class _ConchImages(nn.Module):
    """CONCH's image tower as its makers advise for MIL: without the projection to text, and not normalised."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.encode_image(images, proj_contrast=False, normalize=False)


def _tried(spec: EncoderSpec, module: nn.Module, parts: list[Any], identity: str = "") -> Built:
    size, was_training = spec.transform.size, module.training
    device = next(module.parameters(), torch.zeros(())).device
    try:
        with torch.no_grad():
            features = module.eval()(torch.zeros(2, 3, size, size, device=device))
    except Exception as error:  # It is not our code.
        raise InputError(f"{spec.name} fails on images [2, 3, {size}, {size}]: {error!r}.") from error
    finally:
        module.train(was_training)
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
        found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise InputError(f"{spec.name} must give a tensor [images, features], and for two images it gives {found}.")
    digest = "+".join(filter(None, [hash_tensors(module.state_dict()), identity]))
    return Built(replace(spec, width=features.shape[1]), digest, plug_ins.packed(module, parts))


def build_plug_in(name: str, stored_as: str) -> Built:
    """Build a module, or call the class or function that makes one. Any random weights are the same each time."""
    made = given = plug_ins.load(name)
    if not isinstance(given, nn.Module):
        try:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                made = given()
        except Exception as error:  # It is not our code.
            raise InputError(f"{name} cannot be called without arguments: {error!r}.") from error
    if not isinstance(made, nn.Module):
        raise InputError(f"{name} must be a torch.nn.Module, or make one, and gives a {type(made).__name__}.")
    settings = dict(getattr(made, "pulmo", {}))
    for key in settings.keys() - _SETTINGS:
        raise InputError(f"{name}.pulmo has the unknown key '{key}'. {suggest(key, _SETTINGS)}")
    tile_um = settings.pop("tile_um", EncoderSpec.tile_um)
    try:
        transform = Transform(**{"resize": settings.get("size", 224)} | settings)
    except ValueError as error:
        raise InputError(f"{name}.pulmo: {error}") from error
    spec = EncoderSpec(name=stored_as, architecture="", pooling="model", transform=transform, tile_um=tile_um)
    kinds = list({type(part) for part in made.modules()})
    parts = [*kinds, plug_ins.defined_by(given)]
    return _tried(spec, made, parts, plug_ins.code_digest(kinds)[:16])


def build_conch(spec: EncoderSpec, file: Path | None) -> Built:
    """Build CONCH from its weights with its makers' package, or CONCH 1.5 with TITAN's code from the hub."""
    assert spec.repo
    module: nn.Module
    try:
        if spec.architecture == "conch":
            from conch.open_clip_custom import create_model_from_pretrained

            module = _ConchImages(create_model_from_pretrained("conch_ViT-B-16", str(file))[0])
        else:
            plug_ins.require_trust(spec.name, spec.repo)
            module = hub_model(spec.repo).return_conch()[0]
    except ModuleNotFoundError as error:
        raise InputError(
            f"{spec.name} needs the package {error.name}. conch is at https://github.com/mahmoodlab/CONCH."
        ) from error
    except PulmoError:
        raise
    except Exception as error:  # It is not our code.
        raise InputError(f"{spec.name} cannot be built by its makers' code: {error!r}.") from error
    return _tried(spec, module, list({type(part) for part in module.modules()}))
