"""What a run can say of itself in words: against its baselines, for TRIPOD+AI, and on a model's card."""

from importlib.metadata import version

import pandas as pd

from pulmo_ray.base.errors import format_list
from pulmo_ray.config.train import SweepConfig
from pulmo_ray.crossval.baselines import CLINICAL, LINEAR, SITE
from pulmo_ray.crossval.plan import CrossValidationData
from pulmo_ray.evaluation.evaluation import Evaluation
from pulmo_ray.report.methods import design_text, features_text
from pulmo_ray.report.page import p_text
from pulmo_ray.stats.metrics import metric_name
from pulmo_ray.stats.scores import ALL, POOLED

NOT_EXTERNAL = "These scores are internal. A model often does worse on another hospital's slides."
_BASELINES = {LINEAR: "a linear model of each bag's mean", CLINICAL: "clinical data alone", SITE: "the site alone"}


def against_baselines(baselines: pd.DataFrame, chance: float) -> tuple[list[str], list[str]]:
    """Return the sentence that compares the model with its baselines, and any cautions that follow."""
    rows = baselines[baselines["model"].isin(_BASELINES)]
    scores = [
        f"{_BASELINES[row.model]} {row.value:.3f} (p {p_text(row.p) or 'undefined'})" for row in rows.itertuples()
    ]
    lead = (
        [f"Baselines, on the same folds, with the unadjusted p of each difference: {'; '.join(scores)}."]
        if scores
        else []
    )
    cautions = []
    if ((rows["model"] == SITE) & (rows["low"] > chance)).any():
        cautions.append("The site alone predicts the outcome, so the model may have learnt the site. See Baselines.")
    if ((rows["model"] == CLINICAL) & ~(rows["difference_low"] > 0)).any():
        cautions.append("The model is not clearly better than the clinical data alone.")
    return lead, cautions


def tripod_answers(
    data: CrossValidationData, config: SweepConfig, scores: Evaluation, leader: str, fitting: str
) -> dict[str, str]:
    task, metrics = data.task, scores.tables["metrics"]
    recipes, groups = [features.recipe for features in data.features.values()], format_list(config.by, 10)
    measures = [metric_name(name) for name in metrics["metric"].unique() if not name.endswith(POOLED)]
    left_out = " ".join(note for note in data.notes if note.startswith("Left out")) or "No row lacked its outcome."
    clinical = f" Clinical data: {format_list(config.covariates, 20)}." if config.fuse else ""
    missing = " A missing clinical number was the mean, with an indicator." if config.covariates else ""
    weighted = "By default, hila weighs the classes alike, and that shift is undone in its probabilities. "
    return {
        "6a": f"Patients are counted by {groups} under Cohort." if groups else "",
        "6b": f"Rows were kept where {format_list(config.where, 20)}." if config.where else "",
        "7": f"{features_text(recipes)} The table was checked for conflicting labels, and for slides under two names.",
        "8a": data.description[0],
        "9a": f"All tiles of a bag were used; none was chosen by its outcome.{clinical}",
        "9b": f"Features of tiles, from {format_list([recipe.encoder for recipe in recipes], 10)}.",
        "10": "Every patient with a slide and an outcome was used. pulmo makes no calculation of sample size.",
        "11": left_out + missing,
        "12a": f"By {design_text(config, data.folds)}. splits.csv has every patient's roles.",
        "12b": "Features were standardised on each fold's own patients, without its test patients.",
        "12c": fitting,
        "12d": "A patient's slides were always in one role, and were resampled together."
        + (f" Each {config.holdout_by} was in one fold." if config.holdout_by else ""),
        "12e": f"{'; '.join(measures)}. {scores.intervals}",
        "12f": "No model was updated after it was tested.",
        "12g": "A tested patient is scored by their own fold's model, and a new one by the mean of all folds' models.",
        "13": f"{weighted if 'hila' in config.aggregator else ''}No outcome was over- or undersampled.",
        "15": task.methods_text() or "The output is the predicted value. There is no threshold.",
        "16": "Training and test patients are of one cohort. Any external cohort has a part of its own.",
        "18f": f"The analysis used pulmo_ray {version('pulmo-ray')}, which is under the Apache-2.0 licence.",
        "20a": "See Flow of patients and slides.",
        "20b": "See Cohort.",
        "21": " ".join(data.description),
        "22": f"model/ has the weights of {leader}, its thresholds and its card.",
        "23a": scores.lead[0],
        "23b": f"See Subgroups, by {groups}." if (metrics["group"] != ALL).any() else "",
        "24": "Not applicable: no model was updated.",
        "26": " ".join(scores.cautions),
        "27a": "Slides without usable tissue get no prediction, and those unlike the training data are marked.",
    }
