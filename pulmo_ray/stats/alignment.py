"""Line two tables of predictions up, or say why they cannot be."""

from dataclasses import replace

import numpy as np

from pulmo_ray.base.errors import InputError, some
from pulmo_ray.base.predictions import Classified, Predictions, Survival, class_index
from pulmo_ray.base.same_patient import patient_key


def aligned(first: Predictions, other: Predictions, names: tuple[str, str], paired: bool = True) -> Predictions:
    """`other` with its classes in the order of `first`. Paired models must agree on samples, patients and truth."""
    both = f"{names[0]} and {names[1]}"
    if type(first) is not type(other):
        raise InputError(f"{both} are of different tasks: one has classes, and the other survival.")
    if isinstance(first, Classified) and isinstance(other, Classified):
        if len(first.classes) != len(other.classes):
            raise InputError(f"{both} have different classes: {some(first.classes)}, against {some(other.classes)}.")
        order = np.array([class_index(other.classes, name, names[1]) for name in first.classes])
        renumbered = np.argsort(order)
        other = replace(
            other,
            classes=first.classes,
            label=renumbered[other.label],
            probability=other.probability[:, order],
            positive=first.positive,
            call=renumbered[other.called],
        )
    if not paired:
        return other
    if not np.array_equal(first.sample, other.sample):
        odd = sorted(set(first.sample) ^ set(other.sample))
        raise InputError(
            f"{both} have different samples: {len(odd)} are in only one, such as {some(odd, 3)}. "
            "Models are compared on the same samples; for separate cohorts, use --independent."
        )
    for field in ("patient", "time", "event") if isinstance(first, Survival) else ("patient", "label"):
        ours, theirs = getattr(first, field), getattr(other, field)
        if field == "patient":
            ours, theirs = (np.array([patient_key(name).name for name in side], object) for side in (ours, theirs))
        if (differs := ours != theirs).any():
            raise InputError(
                f"{both} differ in the {field} of {differs.sum()} samples: {some(first.sample[differs], 3)}."
            )
    return other
