"""A methods paragraph, from the settings that were used."""

from importlib.metadata import version

from pulmo_ray.base.errors import pluralize
from pulmo_ray.base.records import Recipe
from pulmo_ray.config.cohort import HOLDOUT_VALIDATION, VALIDATION_SHARE
from pulmo_ray.config.pretrain import LORA_ALPHA, LORA_RANK, PretrainConfig
from pulmo_ray.config.train import SweepConfig
from pulmo_ray.report.evaluation import method
from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.tasks.registry import bags_are_patients, task_of


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _features(recipes: list[Recipe]) -> str:
    ways: dict[str, list[str]] = {}
    for recipe in recipes:
        if recipe.tissue is None:
            way = "Features were imported from another tool, for"
        else:
            size = f"{recipe.tile_um:g} µm" if recipe.tile_um else "256, 512 or 1,024 px, by magnification,"
            resized = f" resized to {recipe.transform.resize} px and" if recipe.transform else ""
            way = f"Tiles of {size} with at least {recipe.tissue.min_tissue:.0%} tissue were{resized} encoded with"
        ways.setdefault(way, []).append(recipe.encoder)
    return " ".join(f"{way} {_listed(names)}." for way, names in ways.items())


def _design(config: SweepConfig, folds: int) -> str:
    if config.splits:
        return f"a supplied split of {pluralize(folds, 'fold')}, checked to share no patient"
    if config.holdout:
        return (
            f"a stratified hold-out of {config.holdout:.0%} of patients, with {HOLDOUT_VALIDATION:.0%} for validation"
        )
    unit = f"the column {config.patient_col}" if config.patient_col else "patient"
    kept = f"with each {config.holdout_by} in one fold" if config.holdout_by else f"stratified and grouped by {unit}"
    carved = f"{VALIDATION_SHARE:.0%} of each fold's training patients"
    return f"{folds}-fold cross-validation, {kept}, with {carved} for validation"


def training_text(
    config: SweepConfig,
    recipes: list[Recipe],
    aggregators: list[str],
    configurations: int,
    tested: Predictions,
    baselines: list[str],
) -> str:
    task = task_of(tested)
    score, loss = task.headline_name, task.loss_name
    kept = "loss" if config.select == "loss" else score
    sentences = [
        _features(recipes),
        (f"Rows were kept where {_listed(config.where or [''])}." if config.where else ""),
        (f"The classes were {'; '.join(config.classes)}." if config.classes else ""),
        ("Each patient's slides were one bag." if bags_are_patients(config) else ""),
        (f"Patients were as in the column {config.patient_col}." if config.patient_col else ""),
        f"Slide-level models of {config.outcome} ({_listed(aggregators)}) were trained on {loss} with "
        f"Adam (learning rate {config.learning_rate:g}, cosine decay) for up to {config.epochs} epochs, with a "
        f"patience of {config.patience}, keeping the epoch with the best validation {kept}.",
        (f"The settings {_listed(config.setting or [''])} were fixed." if config.setting else ""),
        (f"In place of those values, {_listed(config.space or [''])} were searched." if config.space else ""),
        f"They were tested on {len(tested):,} samples of {tested.patients:,} patients "
        f"by {_design(config, tested.folds)}.",
        (
            f"In each fold, the best of {configurations} configurations by validation {score} predicted the test rows."
            if configurations > 1
            else ""
        ),
        (f"After {config.prune} epochs, only the best third in each fold trained on." if config.prune else ""),
        (f"The {score} compared only pairs of cases within a fold." if tested.folds > 1 else ""),
        task.methods_text(),
        method(Resampler(config.resamples, seed=config.seed), tested.folds),
        ("Configurations were compared on the same patients, with Holm's adjustment." if configurations > 1 else ""),
        f"Baselines ({'; '.join(baselines)}) used ridge {task.linear_model_name} regression"
        f"{f', with the clinical data on {_listed(config.covariates)}' if config.covariates else ''}."
        if baselines
        else "",
        f"The analysis used pulmo_ray {version('pulmo-ray')}.",
    ]
    return " ".join(filter(None, sentences))


def pretraining_text(config: PretrainConfig, tiles: int, slides: int, transductive: bool) -> str:
    seen = "Tested patients were not left out (transductive)." if transductive else "Tested patients were left out."
    return (
        f"{config.encoder.rpartition('/')[2]} was adapted by DINO with LoRA (rank {LORA_RANK}, alpha {LORA_ALPHA}) for "
        f"{config.steps:,} steps of {config.batch:,} tiles, drawn from {tiles:,} tiles of "
        f"{pluralize(slides, 'slide')}. {seen}"
    )
