"""Find the tumour tiles, join them into foci, and classify the bag by the surest tile and the largest focus."""

import numpy as np
from torch import Tensor, nn

from pulmo_ray.base.errors import InputError
from pulmo_ray.mil.detector import MEASURES, Detector
from pulmo_ray.mil.interface import Output, Solver, Target, TrainingSet
from pulmo_ray.mil.tile_space import TileSpace


class Focus(Solver):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.space = TileSpace(width)
        self.detector = Detector(self.space.size)
        self.classifier = nn.Linear(MEASURES, outputs)

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        measures, tumour = self.detector.describe(self.space(tiles), cells)
        logits, attention = self.classifier(measures), tumour + 1e-12
        return Output(logits, attention / attention.sum(), tumour=self.detector.given(tumour, logits))

    def solve(self, data: TrainingSet) -> np.ndarray:
        fit = self.detector.fit(data, self.space.fit(data), self.space)
        if fit is None:
            raise InputError(
                "focus needs, in each fold, a few patients with a slide of the lowest class and a few with "
                "another. Name the classes with --order, or choose another aggregator."
            )
        return self.adopt(fit)
