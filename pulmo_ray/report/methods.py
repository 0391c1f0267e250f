"""A methods paragraph, from the settings that were used."""

from collections.abc import Iterator
from importlib.metadata import version

from pulmo_ray.base.errors import pluralize
from pulmo_ray.base.records import Recipe
from pulmo_ray.config.cohort import HOLDOUT_VALIDATION, VALIDATION_SHARE
from pulmo_ray.config.pretrain import LORA_ALPHA, LORA_RANK, PretrainConfig
from pulmo_ray.config.train import SweepConfig
from pulmo_ray.report.evaluation import method
from pulmo_ray.stats.metrics import metric_name
from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.tasks.registry import AnyTask, bags_are_patients, task_of


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def features_text(recipes: list[Recipe]) -> str:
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


def design_text(config: SweepConfig, folds: int) -> str:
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


def _labelling(config: SweepConfig) -> Iterator[str]:
    if config.where:
        yield f"Rows were kept where {_listed(config.where)}."
    if config.classes:
        yield f"The classes were {'; '.join(config.classes)}."
    if config.start:
        yield f"Time ran from {config.start}."
    if bags_are_patients(config):
        yield "Each patient's slides were one bag."
    if config.patient_col:
        yield f"Patients were as in the column {config.patient_col}."


def fitting_text(config: SweepConfig, task: AnyTask, aggregators: dict[str, bool]) -> Iterator[str]:
    if solvers := [name for name, is_solver in aggregators.items() if is_solver]:
        yield (
            f"Slide-level models of {config.outcome} ({_listed(solvers)}) were fitted on each fold's training and "
            "validation patients. Their penalties, weights and calibration came from held-out scores of those patients."
        )
    if networks := [name for name in aggregators if name not in solvers]:
        kept = "loss" if config.select == "loss" else task.headline_name
        yield (
            f"Slide-level networks for {config.outcome} ({_listed(networks)}) were trained on {task.loss_name} with "
            f"Adam (learning rate {config.learning_rate:g}, cosine decay) for up to {config.epochs} epochs, with a "
            f"patience of {config.patience}, keeping the epoch with the best validation {kept}."
        )
    if config.setting:
        yield f"The settings {_listed(config.setting)} were fixed."
    if config.space:
        yield f"In place of those values, {_listed(config.space)} were searched."
    if config.prune:
        yield f"After {config.prune} epochs, only the best third in each fold trained on."
    if config.fuse:
        yield f"The images' score was added to that of a ridge regression on {_listed(config.covariates)}."


def _testing(config: SweepConfig, configurations: int, tested: Predictions, baselines: list[str]) -> Iterator[str]:
    task, design = task_of(tested), design_text(config, tested.folds)
    yield f"They were tested on {len(tested):,} samples of {tested.patients:,} patients by {design}."
    if configurations > 1:
        yield (
            f"In each fold, the best of {configurations} configurations by validation {task.headline_name} predicted "
            "the test rows. Configurations were compared on the same patients, with Holm's adjustment."
        )
    if tested.folds > 1:
        yield f"{metric_name(task.rank_metric)} compared only pairs of cases within a fold."
    yield task.methods_text()
    yield method(Resampler(config.resamples, seed=config.seed), tested.folds)
    if baselines:
        clinical = f", with the clinical data on {_listed(config.covariates)}" if config.covariates else ""
        yield f"Baselines ({'; '.join(baselines)}) used calibrated ridge regression{clinical}."


def training_text(
    config: SweepConfig,
    recipes: list[Recipe],
    aggregators: dict[str, bool],
    configurations: int,
    tested: Predictions,
    baselines: list[str],
) -> str:
    """Write the methods paragraph on training. `aggregators` says of each whether it is fitted without epochs."""
    sentences = [
        features_text(recipes),
        *_labelling(config),
        *fitting_text(config, task_of(tested), aggregators),
        *_testing(config, configurations, tested, baselines),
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
