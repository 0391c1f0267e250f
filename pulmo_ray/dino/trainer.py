"""The LoRA-DINO step, for a lone process and for each worker of a torch.distributed group."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from pulmo_ray.base.devices import place_in_group, summed, trains_in_bf16
from pulmo_ray.base.log import log
from pulmo_ray.config.pretrain import DinoOptions
from pulmo_ray.dino.head import dino_loss, targets
from pulmo_ray.dino.schedule import rates_at
from pulmo_ray.dino.student import Student
from pulmo_ray.dino.views import VIEWS, draw, make_views
from pulmo_ray.encoders.network import Network

_CENTRE_MOMENTUM, _CLIP, _MOST_GRAPHS = 0.9, 3.0, 48
# Tiles to a pass. On a GPU this halves until it fits.
_MICRO_BATCH = {"cpu": 4, "cuda": 64}


class Measures(NamedTuple):
    """How training is going, over the global batch.

    The teacher's `information` is how far its targets differ between tiles, in nats; `effective_rank` and `spread` are
    of its features.
    """

    loss: float
    teacher_entropy: float
    information: float
    effective_rank: float
    spread: float


def pass_size(tiles: int, most: int) -> int:
    """Choose how many tiles go in a pass: a number that divides them evenly, if one is at least half of `most`."""
    sizes = range(min(most, tiles), (most - 1) // 2, -1)
    return next((size for size in sizes if not tiles % size), min(most, tiles))


class Trainer:
    def __init__(self, network: Network, options: DinoOptions, device: str = "cpu", compile: bool = False) -> None:
        self.options, self.device, self.micro_batch = options, device, _MICRO_BATCH[device]
        self.rank, self.workers = place_in_group()
        self.positions: list[int] = np.array_split(np.arange(options.batch), self.workers)[self.rank].tolist()
        self.is_bf16 = trains_in_bf16(options.precision, device)
        torch.manual_seed(options.seed)
        self.student = Student(network, options.prototypes)
        if self.is_bf16:
            self.student.halve()
        self.student.to(device)
        self._to_compile = list(network.backbone.blocks) if compile else []
        self.trained = {name: value for name, value in self.student.named_parameters() if value.requires_grad}
        self.teacher = {name: value.detach().clone() for name, value in self.trained.items()}
        self.centre = torch.zeros(options.prototypes, device=device)
        # Every gradient is a view of one buffer, which is all that crosses the network besides a few sums.
        self._gradients = torch.zeros(sum(value.numel() for value in self.trained.values()), device=device)
        parts = self._gradients.split([value.numel() for value in self.trained.values()])
        for value, part in zip(self.trained.values(), parts, strict=True):
            value.grad = part.view_as(value)
        groups = [{"params": [v for v in self.trained.values() if (v.ndim > 1) == decays]} for decays in (True, False)]
        self.optimiser = torch.optim.AdamW(groups, weight_decay=0, fused=True)

    def step(self, step: int, tiles: np.ndarray) -> "Pending":
        """One update. `tiles` are this worker's `positions` of the global batch."""
        rates, pixels = rates_at(step, self.options), torch.from_numpy(tiles).to(self.device)
        if self._to_compile:  # Each size of a pass costs three graphs, so the size is settled first.
            self._accumulate_what_fits(step, pixels)
            torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS)
            while self._to_compile:
                self._to_compile.pop().compile(dynamic=False)
        sums, features = self._accumulate_what_fits(step, pixels)
        summed(self._gradients)
        means = summed(sums) / (VIEWS * self.options.batch)
        gradients = [value.grad for value in self.trained.values() if value.grad is not None]
        norms = torch.stack(torch._foreach_norm(gradients))
        torch._foreach_mul_(gradients, list((_CLIP / (norms + 1e-6)).clamp(max=1)))
        if rates.is_warming:
            self.trained["head.prototypes"].grad.zero_()  # type: ignore[union-attr]
        for group, decay in zip(self.optimiser.param_groups, (rates.weight_decay, 0), strict=True):
            group["lr"], group["weight_decay"] = rates.learning_rate, decay
        self.optimiser.step()
        with torch.no_grad():
            torch._foreach_lerp_(list(self.teacher.values()), list(self.trained.values()), 1 - rates.momentum)
        self.centre.lerp_(means[0, :-1], 1 - _CENTRE_MOMENTUM)
        return Pending(means, features)

    def _accumulate_what_fits(self, step: int, tiles: Tensor) -> tuple[Tensor, Tensor]:
        while True:
            try:
                return self._accumulate(step, tiles)
            except torch.OutOfMemoryError:
                if self.micro_batch == 1:
                    raise
                log.warning(f"The GPU has no room for {self.micro_batch} tiles at once, so half as many are tried.")
            self.micro_batch //= 2

    def _accumulate(self, step: int, tiles: Tensor) -> tuple[Tensor, Tensor]:
        """Gradients; sums [2, K + 1] of the teacher's outputs and the loss, and of its targets and their entropy;
        and its features of the first views."""
        self._gradients.zero_()
        sums, features = torch.zeros(2, self.options.prototypes + 1, device=self.device), []
        size = pass_size(len(tiles), self.micro_batch)
        for start in range(0, len(tiles), size):
            part = slice(start, start + size)
            views = make_views(tiles[part], draw(self.options.seed, step, self.positions[part]))
            with torch.autocast(self.device, torch.bfloat16, enabled=self.is_bf16):
                with torch.no_grad():
                    seen, taught = functional_call(self.student, self.teacher, views)
                guessed = self.student(views)[1]
            target = targets(taught, self.centre)
            loss = dino_loss(guessed, target).sum()
            (loss / (VIEWS * self.options.batch)).backward()
            sums[0] += torch.cat([taught.float().sum(dim=0), loss.detach()[None]])
            sums[1] += torch.cat([target.sum(dim=0), torch.special.entr(target).sum()[None]])
            features.append(seen[: len(seen) // VIEWS])
        return sums, torch.cat(features)

    def measure(self, pending: "Pending") -> Measures:
        """Measure a step.

        Every worker must ask at the same steps. This waits for the device, so it is not done at each.
        """
        features = pending.features.new_zeros(self.options.batch, pending.features.shape[1])
        features[self.positions] = pending.features
        centred = (summed(features) - features.mean(dim=0)).double()
        loss, entropy = pending.means[:, -1].tolist()
        information = torch.special.entr(pending.means[1, :-1].double()).sum().item() - entropy
        if not centred.isfinite().all():
            return Measures(np.nan, entropy, information, np.nan, np.nan)
        values = torch.linalg.eigvalsh((centred @ centred.T).cpu()).clamp(min=0).sqrt()
        rank = torch.special.entr(values / values.sum().clamp(min=1e-30)).sum().exp().item()  # Roy and Vetterli 2007
        return Measures(loss, entropy, information, rank, (centred.norm() / features.norm().clamp(min=1e-30)).item())

    def state(self) -> dict[str, Tensor]:
        """Return all that training changes, which leaves out the backbone."""
        tensors = {"centre": self.centre}
        for name, value in self.trained.items():
            tensors |= {f"student/{name}": value.detach(), f"teacher/{name}": self.teacher[name]}
            tensors |= {f"adam/{key}/{name}": moment for key, moment in self.optimiser.state.get(value, {}).items()}
        return {name: value.cpu().contiguous() for name, value in tensors.items()}

    @torch.no_grad()
    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.centre.copy_(tensors["centre"])
        for name, value in self.trained.items():
            value.copy_(tensors[f"student/{name}"])
            self.teacher[name].copy_(tensors[f"teacher/{name}"])
            moments = {key: f"adam/{key}/{name}" for key in ("step", "exp_avg", "exp_avg_sq")}
            self.optimiser.state[value] = {k: tensors[at].to(self.device) for k, at in moments.items() if at in tensors}


class Pending(NamedTuple):
    """What a step leaves on the device, for `Trainer.measure`."""

    means: Tensor
    features: Tensor
