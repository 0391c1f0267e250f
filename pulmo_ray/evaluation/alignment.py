"""Line two tables of predictions up, or say why they cannot be."""

import numpy as np

from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.same_patient import patient_key
from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.tasks.registry import task_of


def aligned(first: Predictions, other: Predictions, names: tuple[str, str], paired: bool = True) -> Predictions:
    """Put the classes of `other` in the order of `first`. Paired models must agree on samples, patients and truth."""
    both = f"{names[0]} and {names[1]}"
    task, other_task = task_of(first), task_of(other)
    if not isinstance(task, type(other_task)) and not isinstance(other_task, type(task)):
        raise InputError(f"{both} are of different tasks: {task.kind} and {other_task.kind}.")
    other = task.aligned(other, names)
    if not paired:
        return other
    if not np.array_equal(first.sample, other.sample):
        odd = sorted(set(first.sample) ^ set(other.sample))
        raise InputError(
            f"{both} have different samples: {len(odd)} are in only one, such as {format_list(odd, 3)}. "
            "Models are compared on the same samples; for separate cohorts, use --independent."
        )
    for field in ("patient", *task.columns):
        ours, theirs = getattr(first, field), getattr(other, field)
        if field == "patient":
            ours, theirs = (np.array([patient_key(name).name for name in side], object) for side in (ours, theirs))
        differs = ~np.isclose(ours, theirs, rtol=1e-9, atol=0) if ours.dtype == float else ours != theirs
        if differs.any():
            raise InputError(
                f"{both} differ in the {field} of {pluralize(differs.sum(), 'sample')}: "
                f"{format_list(first.sample[differs], 3)}."
            )
    return other
