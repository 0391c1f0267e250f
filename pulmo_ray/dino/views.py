"""DINO's two global views, made for a whole batch on the training device, with its own draw for each tile."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, conv2d, grid_sample, pad

VIEWS = 2
_BLUR, _SOLARISE, _BLUR_TAPS = (1.0, 0.1), (0.0, 0.2), 13
_GREY = np.tile([0.299, 0.587, 0.114], (3, 1))


class Draw(NamedTuple):
    """A row for each view: `crop` [2, 3] and `colour` [3, 3] matrices; the `pull` towards the mean grey; the
    blur's `sigma` in pixels, or 0; and the level from which pixels are `inverted`."""

    crop: np.ndarray
    colour: np.ndarray
    pull: np.ndarray
    sigma: np.ndarray
    inverted: np.ndarray


def _hue(turns: float) -> np.ndarray:
    """A rotation of the colour cube about its grey axis."""
    angle, cross = 2 * math.pi * turns, np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    return np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross


def _one(rng: np.random.Generator, view: int) -> tuple[np.ndarray, np.ndarray, float, float, float]:
    area, aspect = rng.uniform(0.4, 1), math.exp(rng.uniform(-1, 1) * math.log(4 / 3))
    width, height = min(math.sqrt(area * aspect), 1), min(math.sqrt(area / aspect), 1)
    x, y = rng.uniform(-1, 1, 2) * (1 - width, 1 - height)
    crop = np.array([[width * rng.choice([-1, 1]), 0, x], [0, height, y]])
    jitter = rng.uniform(-1, 1, 4) * (0.4, 0.4, 0.2, 0.1) * (rng.random() < 0.8)
    brightness, contrast, saturation = 1 + jitter[:3]
    colour = brightness * contrast * _hue(jitter[3]) @ (saturation * np.eye(3) + (1 - saturation) * _GREY)
    colour = _GREY @ colour if rng.random() < 0.2 else colour
    sigma = rng.uniform(0.1, 2) * (rng.random() < _BLUR[view])
    return crop, colour, brightness * (1 - contrast), sigma, 128 if rng.random() < _SOLARISE[view] else 256


def draw(seed: int, step: int, positions: Sequence[int]) -> Draw:
    """Draw the random choices of a step's views.

    Every tile's first view, then every tile's second. Each depends on its place in the global batch alone.
    """
    rows = [_one(np.random.default_rng([seed, 2, step, at, view]), view) for view in range(VIEWS) for at in positions]
    return Draw(*(np.array(column, np.float32) for column in zip(*rows, strict=True)))


def make_views(tiles: Tensor, drawn: Draw) -> Tensor:
    """Turn uint8 tiles [B, S, S, 3] into float32 views [2B, S, S, 3], still from 0 to 255."""
    crop, colour, pull, sigma, inverted = (torch.from_numpy(part).to(tiles.device) for part in drawn)
    images = tiles.permute(0, 3, 1, 2).repeat(VIEWS, 1, 1, 1).float()
    grid = affine_grid(crop, list(images.shape), align_corners=False)
    images = grid_sample(images, grid, "bicubic", "border", align_corners=False).clamp_(0, 255)
    # Brightness, contrast, saturation, hue and greyscale are together one affine map of each pixel.
    grey = images.mean(dim=(2, 3)) @ torch.from_numpy(_GREY[0]).to(images)
    images = torch.baddbmm((pull * grey)[:, None, None], colour, images.flatten(2)).clamp_(0, 255).view(images.shape)
    images = _blurred(images, sigma)
    return torch.where(images >= inverted[:, None, None, None], 255 - images, images).permute(0, 2, 3, 1)


def _blurred(images: Tensor, sigma: Tensor) -> Tensor:
    """One grouped convolution along each axis, with a kernel for each image."""
    reach = _BLUR_TAPS // 2
    offsets = torch.arange(-reach, reach + 1, device=images.device)
    kernels = (-((offsets / sigma.clamp(min=1e-3)[:, None]) ** 2) / 2).softmax(dim=1).repeat_interleave(3, dim=0)
    planes = pad(images.reshape(1, -1, *images.shape[2:]), [reach] * 4, "reflect")
    planes = conv2d(planes, kernels[:, None, :, None], groups=len(kernels))
    return conv2d(planes, kernels[:, None, None, :], groups=len(kernels)).view(images.shape)
