"""Each reader's sensitivity and specificity, and the model's, for every diagnosis against the rest."""

import numpy as np
import pandas as pd

from pulmo_ray.stats.curves import roc_points
from pulmo_ray.stats.predictions import positive_class
from pulmo_ray.stats.readers.reads import CONDITIONS
from pulmo_ray.stats.resampling import wilson
from pulmo_ray.stats.scores import ALL

Curves = dict[tuple[str, str], pd.DataFrame]


def _rates(is_class: pd.Series, is_called: pd.Series) -> dict[str, float]:
    rates: dict[str, float] = {}
    for name, is_right in {"sensitivity": is_called[is_class], "specificity": ~is_called[~is_class]}.items():
        low, high = wilson(np.asarray(is_right.mean(), float), np.asarray(len(is_right), float))
        rates |= {name: is_right.mean(), f"{name}_low": float(low), f"{name}_high": float(high)}
    return rates


def reader_points(reads: pd.DataFrame) -> tuple[pd.DataFrame, Curves]:
    """Return the points, and the model's ROC curves by task and class.

    Only a task of two diagnoses has a curve: of more, the probability of the call does not give that of each class.
    """
    rows, curves = [], {}
    for task, own in reads.groupby(reads["task"] if "task" in reads else pd.Series(ALL, reads.index)):
        classes = tuple(sorted(set(own["truth"])))
        cases = own.dropna(subset="ai_prediction").drop_duplicates("case") if "ai_prediction" in own else own[:0]
        for name in filter(None, [positive_class(classes, None)]) if len(classes) == 2 else classes:
            for (reader, assisted), part in own.groupby(["reader", "assisted"]):
                facts = {"task": task, "class": name, "reader": reader, "condition": CONDITIONS[int(assisted)]}
                rows.append(facts | _rates(part["truth"] == name, part["diagnosis"] == name))
            if cases.empty:
                continue
            is_class, is_called = cases["truth"] == name, cases["ai_prediction"] == name
            rows.append({"task": task, "class": name, "reader": "", "condition": "model"} | _rates(is_class, is_called))
            if len(classes) == 2 and "ai_probability" in cases and cases["ai_probability"].notna().all():
                score = cases["ai_probability"].where(is_called, 1 - cases["ai_probability"])
                _, alarms, hits = roc_points(is_class.to_numpy(), score.to_numpy())
                curves[task, name] = pd.DataFrame({"sensitivity": hits, "specificity": 1 - alarms})
    return pd.DataFrame(rows), curves
