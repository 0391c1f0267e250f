"""The default: several quick, unlike models of a bag, averaged by how well each predicts patients it has not seen.

Each is linear in its own description of the bag:

    the mean of the tiles        a signal that is spread over the slide
    the shares of clusters       how much there is of each kind of tissue
    the means within clusters    what one kind of tissue looks like, however much of it there is
    the nearest tiles            whether a kind of tile is there at all
    the foci                     a few tiles that decide the class, and how far they reach
"""

import numpy as np
import torch
from torch import Tensor, nn

from pulmo_ray.mil.detector import MEASURES, Detector
from pulmo_ray.mil.interface import Output, Solver, Target, TrainingSet
from pulmo_ray.mil.linear import LinearFit, averaged, calibrated, fit_linear
from pulmo_ray.mil.tile_space import TileSpace, closeness, k_means

# The numbers of clusters whose shares are used. The first two also give their means, and the last its nearest tiles.
_CLUSTERINGS, _WITH_MEANS = (2, 4, 16, 128), 2
# A cluster's mean is drawn towards its centre as if by this many more tiles.
_PRIOR_TILES = 5
# Foci are reported if they have most of the say, or would alone give this kappa.
_TRUSTED_KAPPA = 0.8


class Auto(Solver):
    centres: Tensor
    focus_share: Tensor
    tells_foci: Tensor

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.space = TileSpace(width)
        self.detector = Detector(self.space.size)
        self.register_buffer("centres", torch.zeros(sum(_CLUSTERINGS), self.space.size))
        self.register_buffer("focus_share", torch.zeros(()))
        self.register_buffer("tells_foci", torch.tensor(False))
        means = [count * self.space.size for count in _CLUSTERINGS[:_WITH_MEANS]]
        self._sizes = [width, *_CLUSTERINGS, *means, _CLUSTERINGS[-1], MEASURES]
        self.classifier = nn.Linear(sum(self._sizes), outputs)

    def _describe(self, points: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the descriptions that rest on clusters, and each tile's cluster in each clustering."""
        close = closeness(points, self.centres).split(_CLUSTERINGS, dim=1)
        nearest = [part.max(dim=1).indices for part in close]
        sizes = [torch.bincount(own, minlength=count) for own, count in zip(nearest, _CLUSTERINGS, strict=True)]
        means = []
        for own, size, centres in zip(nearest[:_WITH_MEANS], sizes, self.centres.split(_CLUSTERINGS), strict=False):
            sums = nn.functional.one_hot(own, len(centres)).T.to(points.dtype) @ points
            means.append(((sums - size[:, None] * centres) / (size[:, None] + _PRIOR_TILES)).flatten())
        gaps = (close[-1] - points.square().sum(dim=1, keepdim=True) / 2).amax(dim=0)
        return [*((size / len(points)).sqrt() for size in sizes), *means, (2 * gaps / self.space.size).exp()], nearest

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        points = self.space(tiles)
        descriptions, nearest = self._describe(points)
        measures, tumour = self.detector.describe(points, cells)
        logits = self.classifier(torch.cat([tiles.mean(dim=0), *descriptions, measures]))
        pulls = self._pulls(tiles, points, nearest, logits)
        pulls = (pulls - pulls.min()) / (pulls.max() - pulls.min() + 1e-30)
        attention = torch.lerp(pulls, tumour, self.focus_share) + 1e-6
        return Output(
            logits, attention / attention.sum(), tumour=self.detector.given(tumour, logits) if self.tells_foci else None
        )

    def _pulls(self, tiles: Tensor, points: Tensor, nearest: list[Tensor], logits: Tensor) -> Tensor:
        """Find how far each tile moves the mean, shares and clusters' means towards the likeliest class [N].

        Where there is a single score, such as a risk, it is towards a higher one.
        """
        rows = self.classifier.weight
        towards = rows[0] if (rows == rows[0]).all() else rows[logits.argmax()] - rows.mean(dim=0)
        on_mean, *weights = towards.split(self._sizes)
        pulls = tiles @ on_mean / len(tiles)
        for number, (own, centres) in enumerate(zip(nearest, self.centres.split(_CLUSTERINGS), strict=True)):
            size = torch.bincount(own)[own]
            pulls = pulls + weights[number][own] / (2 * (size * len(tiles)).sqrt())
            if number < _WITH_MEANS:
                slopes = weights[len(_CLUSTERINGS) + number].view_as(centres)[own]
                pulls = pulls + (slopes * (points - centres[own])).sum(dim=1) / (size + _PRIOR_TILES)
        return pulls

    def solve(self, data: TrainingSet) -> np.ndarray:
        task, truth, bags = data.task, data.truth, self.space.fit(data)
        self.centres.copy_(torch.cat([k_means(bags.sample, count, data.rng) for count in _CLUSTERINGS]))
        fits = [fit_linear(task, truth, bags.means, bags.gain)]
        for rows in zip(*(self._describe(bags[row])[0] for row in range(len(bags))), strict=True):
            fits.append(fit_linear(task, truth, torch.stack(rows).double().numpy()))
        of_foci = self.detector.fit(data, bags, self.space)
        fit, shares = averaged([*fits, of_foci] if of_foci else fits, task, truth)
        if of_foci:
            self.focus_share.fill_(shares[-1])
            # Unless the task itself says which class is clear, what the detector finds need not be tumour.
            score = task.score(task.with_outputs(truth, task.as_outputs(of_foci.held_out)))
            is_trusted = shares[-1] > 0.5 or score >= _TRUSTED_KAPPA
            self.tells_foci.fill_(bool(is_trusted and len(task.clear_groups(truth)) == 1))
        else:
            fit = LinearFit(np.pad(fit.weight, [(0, MEASURES), (0, 0)]), fit.bias, fit.held_out)
        return self.adopt(calibrated(fit, task, truth))
