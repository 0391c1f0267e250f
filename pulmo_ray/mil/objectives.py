"""What a model learns: classes, or survival in bins. Whatever is estimated here comes from training rows alone."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from pulmo_ray.base.predictions import Classified, Predictions, Survival
from pulmo_ray.mil.interface import Lesson

BINS = 4


class Classes:
    """Cross-entropy. A weight N / (C N_c) multiplies the loss itself: in a mean over one bag it would cancel."""

    def __init__(self, truth: Classified, train: np.ndarray, weighted: bool) -> None:
        classes, self._labels = len(truth.classes), truth.label
        counts = np.bincount(truth.label[train], minlength=classes)
        self._weights = len(train) / (classes * counts) if weighted else np.ones(classes)
        # Weights raise each logit by their logarithm, which must come off before it is a probability.
        self.shift = np.log(self._weights)

    def lesson(self, sample: int) -> Lesson:
        label = int(self._labels[sample])
        return Lesson(label, lambda logits: -float(self._weights[label]) * logits.float().log_softmax(dim=0)[label])


class Hazards:
    """The discrete-time likelihood, in bins cut at the quartiles of the times of events."""

    shift = np.zeros(BINS)

    def __init__(self, truth: Survival, train: np.ndarray) -> None:
        self.edges = np.quantile(truth.time[train][truth.event[train]], np.arange(1, BINS) / BINS)
        self._bins, self._events = np.searchsorted(self.edges, truth.time, side="right"), truth.event

    def lesson(self, sample: int) -> Lesson:
        return Lesson(None, partial(survival_loss, last=int(self._bins[sample]), event=bool(self._events[sample])))


def survival_loss(logits: Tensor, last: int, event: bool) -> Tensor:
    """-log S[last - 1] - log h[last] for an event, and -log S[last] for a censored case."""
    logits = logits.float()
    return -logsigmoid(-logits[:last]).sum() - logsigmoid(logits[last] if event else -logits[last])


def objective_of(truth: Predictions, train: np.ndarray, weighted: bool) -> Classes | Hazards:
    if isinstance(truth, Survival):
        return Hazards(truth, train)
    assert isinstance(truth, Classified)
    return Classes(truth, train, weighted)


def read_out(logits: Tensor, survival: bool) -> np.ndarray:
    """Logits [B, C] to probabilities [B, C], or to risks [B]: minus the sum of the survival curve."""
    logits = logits.detach().cpu().double()
    return (-torch.sigmoid(-logits).cumprod(dim=1).sum(dim=1) if survival else logits.softmax(dim=1)).numpy()


def is_read_out(outputs: np.ndarray) -> bool:
    """Whether stored outputs can have come from `read_out`."""
    if outputs.ndim == 1:
        return bool(((outputs >= -BINS) & (outputs < 0)).all())
    return bool((outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1))
