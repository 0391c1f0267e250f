"""model_card.md: a model's task, data, recipe, performance, thresholds and limits, for people to read."""

import re
from collections.abc import Sequence
from importlib.metadata import version

from pulmo_ray.mil.card import ModelCard
from pulmo_ray.mil.registry import aggregator_spec

CARD_TEXT = "model_card.md"
_UNKNOWN = ["Not known: the model was converted from another's weights."]


def _as_text(line: str) -> str:
    """Keep names from a table from being read as Markdown or HTML."""
    return re.sub(r"([\\`*\[\]<>&|~$]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(line.split()))


def card_text(
    card: ModelCard, data: Sequence[str] = (), performance: Sequence[str] = (), limits: Sequence[str] = ()
) -> bytes:
    task, recipe = card.make_task(), card.recipe
    outcome = card.labelling.get("target") or card.labelling.get("time") or "an outcome that was not recorded"
    clinical = list(dict.fromkeys(term.column for fusion in card.fusions for term in fusion.terms))
    size = f"{recipe.tile_um:g} µm" if recipe.tile_um else "a size that was not recorded, or that goes by magnification"
    parts = {
        "Task": [
            f"It predicts {outcome} ({card.task}), from a bag of slides.",
            f"Classes: {classes}." if (classes := ", ".join(card.classes)) else "",
            f"It also takes {', '.join(clinical)}." if clinical else "",
        ],
        "Data": [f"The cohort is called {card.cohort}.", *data] if data else _UNKNOWN,
        "Recipe": [
            f"Tiles are of {size}, and are encoded with {recipe.encoder}.",
            "The features were imported from another tool." if recipe.imported_from else "",
            f"The aggregator is {card.aggregator}. {aggregator_spec(card.aggregator).description}.",
            f"A prediction is the mean of {len(card.weights)} folds' models." if card.weights[1:] else "",
            f"It was written by pulmo_ray {version('pulmo-ray')}. model.json has every setting.",
        ],
        "Performance": performance or _UNKNOWN,
        "Thresholds": [
            task.methods_text() if data else "",
            *(f"The threshold of {name} is {value:.4g}." for name, value in card.thresholds.items()),
            *(
                f"Triage clears {name} from {value:.4g}, for a PPV of {card.ppv}."
                for name, value in card.triage.items()
            ),
            "" if card.thresholds or card.triage else "It has no threshold.",
        ],
        "Limits": [
            "It is research software, not a medical device.",
            *limits,
            "It answers for any slide, of any organ or stain. "
            + ("Those unlike its training data are marked." if card.reference else "It cannot mark unfamiliar ones."),
            "The encoder was pretrained on the tested patients' slides." if card.transductive else "",
            "The folder has hashes of patients' ids, so treat it as pseudonymous." if card.patients else "",
        ],
    }
    blocks = [
        f"## {title}\n\n" + "".join(f"- {_as_text(line)}\n" for line in lines if line) for title, lines in parts.items()
    ]
    return "\n".join(["# Model card\n", *blocks]).encode()
