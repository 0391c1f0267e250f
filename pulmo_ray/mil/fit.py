"""The one fit loop, for a lone process and for each worker of a torch.distributed group."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pulmo_ray.base.devices import place_in_group, summed, trains_in_bf16
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.records import Bag
from pulmo_ray.base.threads import map_ahead
from pulmo_ray.base.throttle import SaveThrottle
from pulmo_ray.config.train import FitOptions
from pulmo_ray.mil.card import Architecture
from pulmo_ray.mil.checkpoint import Epoch, FoldCheckpoint
from pulmo_ray.mil.interface import Target
from pulmo_ray.mil.model import Model
from pulmo_ray.stats.predictions import Predictions

_WEIGHT_DECAY, _LEAST_GAIN = 1e-5, 0.02
_SAVE_EVERY_S = 5
# Of the free memory. Four fits may share a GPU.
_GPU_SHARE_FOR_BAGS = 0.125


@dataclass(frozen=True)
class FoldSetup:
    """All that decides one fold's fit, but for its bags.

    `truth` has the outcomes of the `train` and `val` samples, whose numbers index it and the bags.
    """

    fold: int
    design: Architecture
    options: FitOptions
    truth: Predictions
    train: np.ndarray
    val: np.ndarray


def best_epoch(epochs: list[Epoch], options: FitOptions) -> Epoch:
    """Return the best of the last stage's epochs."""
    last = [epoch for epoch in epochs if epoch.stage == epochs[-1].stage]
    if options.select == "score":  # Ties go to the lower loss.
        return min(last, key=lambda epoch: (-np.nan_to_num(epoch.val_score), epoch.val_loss))
    return min(last, key=lambda epoch: epoch.val_loss)


def _copy(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.detach().to("cpu", copy=True) for name, value in state.items()}


@contextmanager
def _in_place_of(parameters: Sequence[Tensor], values: list[Tensor]) -> Iterator[None]:
    """Give parameters other values for the length of a block."""
    own = [parameter.data for parameter in parameters]
    for parameter, value in zip(parameters, values, strict=True):
        parameter.data = value
    try:
        yield
    finally:
        for parameter, value in zip(parameters, own, strict=True):
            parameter.data = value


class Fit:
    """The training of one fold's network.

    Every random draw is seeded by its place in the schedule, so neither workers nor restarts change a fit.
    """

    def __init__(
        self, setup: FoldSetup, bag: Callable[[int], Bag], device: str = "cpu", released: Path | None = None
    ) -> None:
        self.setup, self.options, self.bag, self.device = setup, setup.options, bag, device
        self.rank, self.workers = place_in_group()
        self.is_bf16 = trains_in_bf16(self.options.precision, device)
        self.paused: FoldCheckpoint | None = None
        self._resident: dict[int, Bag] = {}
        self._room = _GPU_SHARE_FOR_BAGS * torch.cuda.mem_get_info()[0] if device == "cuda" else 0
        self._seed()
        self.model = Model(setup.design)
        if released:
            self.model.net.load_released(released)
        else:
            self.model.standardise(map(bag, setup.train))
        self.objective = self.model.task.objective(setup.truth, setup.train, self.model.net.class_weights)
        self.model.shift.copy_(torch.from_numpy(self.objective.shift))
        self.model.scale.fill_(self.objective.scale)
        self.model.to(device)

    def _seed(self, *place: int) -> np.random.Generator:
        rng = np.random.default_rng([self.options.seed, self.setup.fold, len(place), *place])
        torch.default_generator.manual_seed(seed := int(rng.integers(2**32)))
        if self.device == "cuda":
            torch.cuda.manual_seed(seed)
        return rng

    def run(
        self,
        checkpoint: FoldCheckpoint | None = None,
        save: Callable[[FoldCheckpoint], None] | None = None,
        until: int | None = None,
    ) -> list[Epoch]:
        """Leave the best weights in `model`, going on from `checkpoint` if there is any.

        A fit that has not ended after `until` epochs stops there, and leaves the state to go on from in `paused`.
        """
        history: list[Epoch] = list(checkpoint.history) if checkpoint else []
        throttle = SaveThrottle(_SAVE_EVERY_S)
        for stage in range(history[-1].stage if history else 0, self.model.net.stages):
            self._seed(stage)
            self.model.net.begin_stage(stage)
            self.parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            optimiser = torch.optim.Adam(self.parameters, weight_decay=_WEIGHT_DECAY, fused=True)
            best: dict[str, Tensor] = {}
            if checkpoint:
                best, checkpoint = checkpoint.restore(self.model, optimiser), None
            while not self._has_ended(epochs := [epoch for epoch in history if epoch.stage == stage]):
                loss, mean_weights = self._train(stage, len(epochs), optimiser)
                with _in_place_of(self.parameters, mean_weights):
                    history.append(Epoch(stage, len(epochs), loss, *self._validate()))
                    if best_epoch([*epochs, history[-1]], self.options) is history[-1]:
                        best = _copy(self.model.state_dict())
                if len(history) == until:
                    state = FoldCheckpoint.of(history, self.model, optimiser, best)
                    self.paused = FoldCheckpoint(history, _copy(state.tensors))
                    self.model.load_state_dict(best)
                    return history
                if save and self.rank == 0:
                    throttle.when_due(lambda: save(FoldCheckpoint.of(history, self.model, optimiser, best)))  # noqa: B023
            self.model.load_state_dict(best)
        self.model.net.finish()
        return history

    def _has_ended(self, epochs: list[Epoch]) -> bool:
        """Tell whether to stop.

        Once the validation bags are all right, the loss creeps down for ever; such gains do not renew patience.
        """
        if len(epochs) <= (patience := self.options.patience) or len(epochs) >= self.options.epochs:
            return len(epochs) >= self.options.epochs
        before, best = best_epoch(epochs[:-patience], self.options), best_epoch(epochs, self.options)
        has_risen = self.options.select == "score" and best.val_score > before.val_score
        return not has_risen and before.val_loss - best.val_loss < _LEAST_GAIN

    def _train(self, stage: int, epoch: int, optimiser: torch.optim.Optimizer) -> tuple[float, list[Tensor]]:
        """Train for an epoch. Return its loss, and the mean of its weights, which is steadier than the last of them."""
        mean_weights = [parameter.detach().clone() for parameter in self.parameters]
        cosine = (1 + math.cos(math.pi * epoch / self.options.epochs)) / 2
        optimiser.param_groups[0]["lr"] = self.options.learning_rate * cosine
        order, batch = self._seed(stage, epoch).permutation(self.setup.train), self.options.batch or self.workers
        total = torch.zeros((), device=self.device)
        self.model.train()
        mine = [place for place in range(len(order)) if place % batch % self.workers == self.rank]
        bags = self._bags(order[mine])
        for updates, start in enumerate(range(0, len(order), batch), 1):
            places = range(start, min(start + batch, len(order)))
            for place in places[self.rank :: self.workers]:
                self._seed(stage, epoch, place)
                target = self._target(order[place])
                with torch.autocast(self.device, torch.bfloat16, enabled=self.is_bf16):
                    output = self.model(next(bags), target)
                loss = target.loss(output.logits)
                ((loss + output.auxiliary) / len(places)).backward()
                total += loss.detach()
            self._share_gradients()
            optimiser.step()
            optimiser.zero_grad()
            self.model.net.after_update()
            with torch.no_grad():
                torch._foreach_lerp_(mean_weights, list(self.parameters), 1 / updates)
        return summed(total).item() / len(order), mean_weights

    def _bags(self, samples: np.ndarray) -> Iterator[Bag]:
        """Yield bags, while the next few are opened. On a GPU they stay there for as long as there is room."""
        numbers = samples.tolist()
        opened = map_ahead(lambda sample: self._resident.get(sample) or self.bag(sample), numbers)
        for sample, bag in zip(numbers, opened, strict=True):
            if sample not in self._resident and bag.embeddings.nbytes <= self._room:
                self._room -= bag.embeddings.nbytes
                moved: dict[str, Any] = {
                    name: torch.as_tensor(value, device=self.device)
                    for name in ("embeddings", "cells")
                    if (value := getattr(bag, name)) is not None
                }
                self._resident[sample] = replace(bag, **moved)
            yield self._resident.get(sample, bag)

    def _target(self, sample: int) -> Target:
        labels, samples = self.objective.labels, np.array([sample])

        def loss(logits: Tensor) -> Tensor:
            return self.objective.loss(logits.float()[None], samples)[0]

        return Target(None if labels is None else int(labels[sample]), loss)

    def _share_gradients(self) -> None:
        """A parameter that no worker used keeps no gradient, and so, as in a lone process, is not updated."""
        if self.workers > 1:
            used = torch.tensor([p.grad is not None for p in self.parameters], dtype=torch.float32, device=self.device)
            parts = [*(torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters), used]
            *sums, used = summed(torch.cat([part.flatten() for part in parts])).split([p.numel() for p in parts])
            for parameter, gradient, count in zip(self.parameters, sums, used.tolist(), strict=True):
                parameter.grad = gradient.view_as(parameter) if count else None

    def logits(self, samples: np.ndarray) -> Tensor:
        """Return the logits [len(samples), C] in float32, on every worker."""
        logits = torch.zeros(len(samples), self.setup.design.outputs, device=self.device)
        if len(mine := samples[self.rank :: self.workers]):
            logits[self.rank :: self.workers] = self.model.logits(self._bags(mine))
        return summed(logits)

    def _validate(self) -> tuple[float, float]:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.is_bf16):
            logits = self.logits(self.setup.val)
        if not math.isfinite(loss := self.objective.loss(logits, self.setup.val).mean().item()):
            raise InputError(f"Training diverged in fold {self.setup.fold}. Lower --learning-rate.")
        found = self.model.task.with_outputs(self.setup.truth.rows(self.setup.val), self.model.read_out(logits))
        return loss, self.model.task.score(found)
