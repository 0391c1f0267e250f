"""From a model's outputs to the columns that a pathologist reads, at the thresholds on its card."""

import numpy as np
import pandas as pd

from pulmo_ray.mil.card import ModelCard

REVIEW = "review"


def call_table(card: ModelCard, outputs: np.ndarray) -> pd.DataFrame:
    """From probabilities [N, C], or risks [N]. A model without thresholds calls its most probable class."""
    if card.task == "survival":
        table, cut = pd.DataFrame({"risk": outputs}), card.thresholds.get("risk")
        return table if cut is None else table.assign(call=np.where(outputs > cut, "high risk", "low risk"))
    outputs, names = outputs.reshape(-1, len(card.classes)), np.array(card.classes, object)

    def likeliest_over(thresholds: dict[str, float], otherwise: np.ndarray | str) -> np.ndarray:
        reached = outputs >= [thresholds.get(name, np.inf) for name in card.classes]
        return np.where(reached.any(axis=1), names[np.where(reached, outputs, -1).argmax(axis=1)], otherwise)

    if len(names) == 2 and card.positive in card.thresholds:
        calls = likeliest_over({card.positive: card.thresholds[card.positive]}, names[names != card.positive][0])
    else:
        calls = likeliest_over(card.thresholds, names[outputs.argmax(axis=1)])
    table = pd.DataFrame(outputs, columns=[f"prob_{name}" for name in names]).assign(call=calls)
    return table.assign(triage=likeliest_over(card.triage, REVIEW)) if card.ppv else table
