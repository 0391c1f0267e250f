"""A scorer of tiles that is learnt from slide labels alone, and a classifier of the foci that it finds.

Some bags are clear: none of their tiles is tumour. Every other bag has at least one such tile. A small network first
learns to tell the two sets of tiles apart. Then, round by round, it is taught again on the tiles of the other bags that
score above the clear bags' worst, and on the clear bags' tiles that it finds hardest.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pulmo_ray.mil.foci import find_foci
from pulmo_ray.mil.interface import TrainingSet
from pulmo_ray.mil.linear import LinearFit, calibrated, logistic
from pulmo_ray.mil.tile_space import ProjectedBags, TileSpace, closeness, k_means

MEASURES = 4
# Each network leaves out a part of the patients, and scores them.
_PARTS = 3
_HIDDEN, _ROUNDS, _STEPS, _BATCH, _LEARNING_RATE, _NOISE = 48, 4, 120, 512, 4e-3, 0.3
# In a round, the most tiles that one bag adds to the lesson; and in the first, how many more for being odd.
_TILES_EACH, _ODD_EACH = 32, 8
# A tile is taught as tumour if it scores above every tile of this share of the clear bags.
_CLEAR_SHARE = 0.8
_WEIGHT_DECAY, _WEIGHT_SD = 0.05, 6.0
_MOST_GROUPS = 8


def measures(scores: np.ndarray, cells: np.ndarray | None) -> np.ndarray:
    """Describe a bag by its tiles' log odds: the top one, how much is tumour, and how long the largest focus is."""
    count = (is_tumour := scores > 0).sum()
    length = np.sqrt(count) if cells is None else find_foci(cells, is_tumour).longest
    return np.array([np.arcsinh(scores.max()), np.log1p(count), np.log1p(length), np.sqrt(length)])


class Detector(nn.Module):
    """Components [N, P] to the log odds [N] that each tile is tumour: the mean of a few small networks."""

    gain: Tensor
    clear_class: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("gain", torch.ones(size))
        self.register_buffer("clear_class", torch.zeros((), dtype=torch.int64))
        self.networks = nn.ModuleList(_network(size) for _ in range(_PARTS))

    def forward(self, points: Tensor) -> Tensor:
        return torch.stack([network(points * self.gain)[:, 0] for network in self.networks]).mean(dim=0)

    def describe(self, points: Tensor, cells: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return a bag's measures, and each tile's probability."""
        scores = self(points)
        found = measures(scores.detach().cpu().numpy(), None if cells is None else cells.cpu().numpy())
        return scores.new_tensor(found), scores.sigmoid()

    def given(self, tumour: Tensor, logits: Tensor) -> Tensor:
        """Weigh tiles' probabilities by that of the bag having any tumour, so that a stray tile is no focus."""
        return tumour * (1 - logits.softmax(dim=0)[self.clear_class])

    def fit(self, data: TrainingSet, bags: ProjectedBags, space: TileSpace) -> LinearFit | None:
        """Train the networks and the classifier of their measures. Return None if no class can be the clear one."""
        part = _parts(data)
        groups = {
            number: clear
            for number, clear in data.task.clear_groups(data.truth).items()
            if min(len(set(part[rows])) for rows in (clear, ~clear)) > 1
        }
        if not 0 < len(groups) <= _MOST_GROUPS:
            return None
        # Partly whitened, a faint direction can be learnt, and noise is not yet as loud as a strong one.
        gain = (space.variances + 1e-3) ** -0.25
        self.gain.copy_(gain / (gain**2 * space.variances).mean().sqrt())
        teacher = _Teacher(bags, self.gain, data.rng)
        promises = {number: teacher.promise(clear, part) if len(groups) > 1 else 0 for number, clear in groups.items()}
        self.clear_class.fill_(chosen := max(promises, key=promises.__getitem__))
        clear = groups[chosen]
        found = np.zeros((len(bags), MEASURES))
        for number, network in enumerate(self.networks):
            teacher.teach(network, clear, np.flatnonzero(part != number), _ROUNDS)
            for row in np.flatnonzero(part == number).tolist():
                found[row] = measures(teacher.scores(network, row).numpy(), bags.cells[row])
        return calibrated(logistic(data.task, data.truth, found, part, _WEIGHT_SD), data.task, data.truth)


def _network(size: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(size, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 1))


def gradient(network: nn.Module, batch: Tensor, truth: Tensor) -> Tensor:
    """Return the gradient of a network's mean log loss, for all its parameters in one vector."""
    first, first_bias, [second], second_bias = network.parameters()
    hidden = torch.addmm(first_bias, batch, first.T).relu_()
    errors = torch.addmv(second_bias, hidden, second).sigmoid_().sub_(truth).div_(len(batch))
    of_hidden = hidden.sign().mul_(torch.outer(errors, second))
    return torch.cat([(of_hidden.T @ batch).flatten(), of_hidden.sum(dim=0), errors @ hidden, errors.sum()[None]])


def _parts(data: TrainingSet) -> np.ndarray:
    """Deal the patients into parts, in the order of their outcomes, so that each part has its share."""
    patient = data.truth.cluster
    sums = [np.bincount(patient, column) for column in data.task.linear_targets(data.truth).T]
    order = np.lexsort([data.rng.random(patient.max() + 1), *sums])
    return (np.argsort(order) % _PARTS)[patient]


class _Teacher:
    """Chooses the tiles of each lesson, and trains a network on them."""

    def __init__(self, bags: ProjectedBags, gain: Tensor, rng: np.random.Generator) -> None:
        self._bags, self._gain, self._rng = bags, gain, rng
        # Where foci are tiny, a random draw misses them. So the first lesson also has each bag's oddest tiles.
        usual = k_means(bags.sample[::4], 16, rng)
        self._first = []
        for row in range(len(bags)):
            points = bags[row]
            oddness = points.square().sum(dim=1) / 2 - closeness(points, usual).amax(dim=1)
            odd = oddness.topk(min(_ODD_EACH, len(points))).indices
            self._first.append(points[torch.cat([odd, self._drawn(torch.arange(len(points)), 2 * _TILES_EACH)])] * gain)

    def _drawn(self, tiles: Tensor, count: int) -> Tensor:
        return tiles[self._rng.permutation(len(tiles))[:count]]

    @torch.no_grad()
    def scores(self, network: nn.Module, row: int) -> Tensor:
        return network(self._bags[row] * self._gain)[:, 0]

    def promise(self, clear: np.ndarray, part: np.ndarray) -> float:
        """Try a class as the clear one, briefly. Return the AUC of the top score on the patients left out."""
        self.teach(network := _network(len(self._gain)), clear, np.flatnonzero(part != 0), rounds=2)
        rows = np.flatnonzero(part == 0)
        tops = np.array([self.scores(network, row).max() for row in rows.tolist()])
        pairs = tops[~clear[rows]][:, None] > tops[clear[rows]]
        return float(pairs.mean()) if pairs.size else 0.5

    def teach(self, network: nn.Module, clear: np.ndarray, rows: np.ndarray, rounds: int) -> None:
        normal, tumour = ([self._first[row] for row in rows if clear[row] == side] for side in (True, False))
        self._train(network, normal, tumour)
        for _ in range(rounds - 1):
            tops = []
            for row in rows[clear[rows]]:
                scores = self.scores(network, row)
                hardest = scores.topk(min(_TILES_EACH, len(scores)))
                normal.append(self._bags[row][hardest.indices] * self._gain)
                tops.append(hardest.values[0].item())
            # A few clear bags may have stray tiles that look like tumour, or a wrong label.
            bar, tumour = np.quantile(tops, _CLEAR_SHARE), []
            for row in rows[~clear[rows]]:
                scores = self.scores(network, row)
                above = torch.nonzero(scores >= min(bar, scores.max().item()))[:, 0]
                tumour.append(self._bags[row][self._drawn(above, _TILES_EACH)] * self._gain)
            self._train(network, normal, tumour)

    @torch.no_grad()
    def _train(self, network: nn.Module, normal: Sequence[Tensor], tumour: Sequence[Tensor]) -> None:
        """Minimise the log loss of noisy, balanced batches with AdamW.

        The network is so small that autograd, torch's optimiser and fresh noise would take most of the time.
        """
        tiles, half = torch.cat([*normal, *tumour]), _BATCH // 2
        first_tumour, size = sum(map(len, normal)), _BATCH * tiles.shape[1]
        sides = [self._rng.integers(*span, (_STEPS, half)) for span in [(0, first_tumour), (first_tumour, len(tiles))]]
        truth, noise = torch.arange(2.0).repeat_interleave(half), _NOISE * torch.randn(3 * size)
        weights = nn.utils.parameters_to_vector(network.parameters())
        nn.utils.vector_to_parameters(weights, network.parameters())  # They are now views of `weights`.
        mean, square = torch.zeros(2, len(weights))
        for step, rows in enumerate(torch.from_numpy(np.hstack(sides)), 1):
            start = int(self._rng.integers(2 * size))
            batch = tiles.index_select(0, rows).add_(noise[start : start + size].view(_BATCH, -1))
            slope, rate = gradient(network, batch, truth), _LEARNING_RATE * (1 - (step - 1) / _STEPS)
            mean.lerp_(slope, 0.1)
            square.lerp_(slope * slope, 0.001)
            spread = (square / (1 - 0.999**step)).sqrt_().add_(1e-8)
            weights.mul_(1 - rate * _WEIGHT_DECAY).addcdiv_(mean, spread, value=-rate / (1 - 0.9**step))
        for parameter in network.parameters():  # safetensors stores no views.
            parameter.data = parameter.data.clone()
