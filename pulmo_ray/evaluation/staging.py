"""Each patient's nodal stage, from the calls of their lymph nodes. Each sample is taken to be one node."""

import re
from typing import Any

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.spelling import key_of
from pulmo_ray.cohort.labels import read_clinical
from pulmo_ray.config.stats import StageOptions
from pulmo_ray.evaluation.subgroups import link_rows, values_by_sample
from pulmo_ray.stats.agreement import Agreement
from pulmo_ray.stats.metrics import point

STAGES = "stages.csv"
NEGATIVE, ITC, MICRO, MACRO = range(4)
_SIZES = {
    NEGATIVE: r"neg(ative)?|normal|benign|none|no(tumou?r)?|clear",
    ITC: r"itcs?|isolated.*",
    MICRO: r"micro.*",
    MACRO: r"macro.*",
}
_POSITIVE = r"pos(itive)?|tumou?r|metasta.*|yes"
_ORDER = ("pN0", "pN0(i+)", "pN1mi", "pN1", "pN2", "pN3")
_STATION = re.compile(r"(?:station|level|ln)?([lr]?)(1[0-4]|[1-9])([lr]|left|right|)([apsi]?)")
_SLIDE_OF_NODE = r"(?i)^(.+?)[\W_]*node[\W_]*\d+$"


def require_stageable(classes: tuple[str, ...], config: StageOptions) -> np.ndarray:
    """Return the size of metastasis that each class stands for. For the lung, `positive` will do."""
    patterns = _SIZES | ({MACRO: f"{_SIZES[MACRO]}|{_POSITIVE}"} if config.stage == "lung" else {})
    sizes = [next((size for size, p in patterns.items() if re.fullmatch(p, key_of(name))), -1) for name in classes]
    if -1 in sizes or NEGATIVE not in sizes:
        raise InputError(
            f"--stage needs the classes negative, itc, micro and macro, and these are {format_list(classes) or 'none'}."
        )
    if config.stage == "lung" and not config.labels:
        raise InputError(
            "--stage lung needs each node's station and the tumour's side. Give their table with --labels."
        )
    return np.array(sizes)


def _camelyon17(nodes: pd.DataFrame) -> str:
    largest = nodes["size"].max()
    if largest < MACRO:
        return _ORDER[largest]
    return "pN2" if (nodes["size"] >= MICRO).sum() > 3 else "pN1"


def _lung(nodes: pd.DataFrame) -> str:
    """The stage goes by the place of the nodes. Isolated cells do not count."""
    positive = nodes[nodes["size"] >= MICRO]
    return f"pN{positive['level'].max()}" if len(positive) else _ORDER[nodes["size"].max()]


def _lung_level(station: str, side: str, where: str) -> int:
    """Say which N a positive node of the IASLC map gives. Without a side, it is on the tumour's."""
    found, tumour = _STATION.fullmatch(key_of(station)), key_of(side)[:1]
    if tumour not in ("l", "r"):
        raise InputError(f"{where}: the side of the tumour is '{side}'. Write left or right.")
    if not found:
        raise InputError(f"{where}: '{station}' is no station. Write it as 4R, 7 or 11L.")
    number, own = int(found[2]), found[1] or found[3][:1]
    if number in (2, 4) and not own:
        raise InputError(f"{where}: station {station} may be on either side. Write {number}R or {number}L.")
    own = {5: "l", 6: "l", 7: tumour}.get(number, own or tumour)
    return 3 if number == 1 or own != tumour else 2 if number < 10 else 1


def _levels(found: Any, config: StageOptions) -> list[int]:
    table = read_clinical(config.labels or "", config, "station", "side")
    links = link_rows(found, table, config)
    columns = table.require("station", "node_station"), table.require("side", "tumour_side", "tumor_side", "laterality")
    stations, sides = (values_by_sample(found, table, links, column).reindex(range(len(found))) for column in columns)
    # The tumour's side may be written in only one of a patient's rows.
    sides = sides.fillna(sides.groupby(found.patient).transform("first"))
    if (lacking := (stations.isna() | sides.isna()).to_numpy()).any():
        raise InputError(f"{table.url} has no station, or no side, for {format_list(found.sample[lacking], 3)}.")
    return [
        _lung_level(station, side, f"{table.url}, {name}")
        for name, station, side in zip(found.sample, stations, sides, strict=True)
    ]


def stage_patients(found: Any, config: StageOptions, is_labelled: bool = True) -> pd.DataFrame:
    """Tabulate each patient's `stage`, and with labels their `label_stage`. `found` are predictions of classes."""
    sizes = require_stageable(getattr(found, "classes", ()), config)
    patients = pd.Series(found.patient).fillna(pd.Series(found.sample).str.extract(_SLIDE_OF_NODE)[0])
    if patients.isna().any():
        raise InputError("--stage needs each slide's patient. Give a table of slides and patients with --labels.")
    nodes, rule = pd.DataFrame({"patient_id": patients}), _camelyon17
    if config.stage == "lung":
        nodes, rule = nodes.assign(level=_levels(found, config)), _lung

    def staged(classes: np.ndarray) -> pd.Series:
        return pd.Series({name: rule(own) for name, own in nodes.assign(size=sizes[classes]).groupby("patient_id")})

    table = pd.DataFrame({"stage": staged(found.called), "nodes": patients.value_counts()})
    table["positive_nodes"] = pd.Series(sizes[found.called] >= MICRO).groupby(patients).sum()
    if is_labelled:
        table["label_stage"] = staged(found.label)
    return table.sort_index().rename_axis("patient_id").reset_index()


def staging_text(stages: pd.DataFrame) -> list[str]:
    counts = stages["stage"].value_counts()
    tally = ", ".join(f"{counts[stage]:,} {stage}" for stage in _ORDER if stage in counts)
    lines = [f"Stages of {pluralize(len(stages), 'patient')}: {tally}."]
    if "label_stage" in stages:
        truth, calls = (stages[column].map(_ORDER.index).to_numpy() for column in ("label_stage", "stage"))
        [kappa] = point(Agreement(truth, calls, 0 * truth, ["kappa"]), len(truth))
        agreement = "" if np.isnan(kappa) else f", with a quadratic kappa of {kappa:.3f}"
        lines.append(f"That is the labels' stage for {(truth == calls).sum():,} of them{agreement}.")
    return lines
