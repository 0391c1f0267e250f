"""Fit an aggregator that needs no epochs, on a fold's training and validation rows together."""

from collections.abc import Callable

import numpy as np
import torch

from pulmo_ray.base.records import Bag
from pulmo_ray.mil.checkpoint import Epoch
from pulmo_ray.mil.fit import FoldSetup
from pulmo_ray.mil.interface import Solver, TrainingSet
from pulmo_ray.mil.model import Model


def solve(setup: FoldSetup, bag: Callable[[int], Bag]) -> tuple[Model, np.ndarray, Epoch]:
    """Return the model, the held-out outputs of the training and then the validation rows, and a summary."""
    rng, rows = np.random.default_rng([setup.options.seed, setup.fold]), np.r_[setup.train, setup.val]
    torch.manual_seed(int(rng.integers(2**32)))
    model = Model(setup.design).eval()
    task, truth = model.task, setup.truth.rows(rows)
    assert isinstance(model.net, Solver)
    scores = model.net.solve(TrainingSet(task, truth, lambda place: bag(rows[place]), rng))
    outputs, is_val = task.as_outputs(scores), np.arange(len(rows)) >= len(setup.train)
    train_loss, val_loss = (task.likelihood(truth.rows(own), scores[own])[0] / own.sum() for own in (~is_val, is_val))
    val_score = task.score(task.with_outputs(truth.rows(is_val), outputs[is_val]))
    return model, outputs, Epoch(0, 0, float(train_loss), float(val_loss), val_score)
