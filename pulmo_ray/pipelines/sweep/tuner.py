"""Run trials on Ray Tune. What is finished is known from the trials' own files, not from Tune's state."""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pulmo_ray.base.errors import TRIES, InputError
from pulmo_ray.config.train import SweepConfig
from pulmo_ray.mil.registry import AGGREGATORS
from pulmo_ray.pipelines.runtime.failures import crashed
from pulmo_ray.pipelines.runtime.nodes import attempts, find_workers
from pulmo_ray.pipelines.runtime.paths import require_visible
from pulmo_ray.pipelines.runtime.session import environment, ray_session
from pulmo_ray.pipelines.sweep.grid import Configuration
from pulmo_ray.pipelines.sweep.trials import Trial
from pulmo_ray.pipelines.train.folds import placed
from pulmo_ray.pipelines.train.workers import fit_resources, workers_worth_starting

_TUNE = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_AIR_NEW_OUTPUT": "0",
}


def _trackers(config: SweepConfig) -> list[Any]:
    from ray.air.integrations import mlflow, wandb

    name = "-".join(["pulmo", config.target or config.time or ""])
    makers: dict[str, Any] = {
        "mlflow": lambda: mlflow.MLflowLoggerCallback(experiment_name=name),
        "wandb": lambda: wandb.WandbLoggerCallback(project=name),
    }
    return [makers[tracker]() for tracker in dict.fromkeys(config.track)]


def _trainable(shared: Any, threads: int) -> Any:
    import ray
    from ray import tune

    class Fold(tune.Trainable):
        """A reused actor keeps its imports, and the small bags that it has opened."""

        def setup(self, config: dict[str, Any]) -> None:
            self.trials = ray.get(shared)

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            return True

        def step(self) -> dict[str, Any]:
            try:
                return {"done": True} | self.trials[self.config["trial"]["number"]].run(threads)
            except InputError as error:  # It would only recur. After any other error, Tune tries on a new actor.
                return {"done": True, "failure": str(error)}

    return Fold


def run_trials(
    trials: list[Trial],
    grid: dict[str, Configuration],
    config: SweepConfig,
    ended: Callable[[Trial, str], None],
    waiting: Callable[[], None],
) -> None:
    """`ended` is told of each trial, with its failure or an empty text. `waiting` is called often meanwhile."""
    with ray_session(config.address):
        import ray
        from ray import tune

        workers, task = find_workers(config.device), next(iter(grid.values())).plan.task
        require_visible(files[0] for features in task.features.values() for files in features.files)
        sizes = np.concatenate([features.bag_bytes for features in task.features.values()])
        # By all of the sweep's trials, not those that are left, so that a resumed run computes as the first did.
        threads, gpus = fit_resources(workers, len(grid) * task.folds, sizes)
        # The slowest aggregators go first, so that the sweep does not end on one.
        left = sorted(trials, key=lambda trial: -list(AGGREGATORS).index(trial.job.task.design.aggregator))
        place = {name: placed(grid[name].plan, workers.device) for name in {trial.name for trial in left}}
        shared = ray.put([replace(trial, job=place[trial.name](trial.job)) for trial in left])
        open_numbers, errors = set(range(len(left))), dict[int, str]()

        class Told(tune.Callback):
            def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
                open_numbers.remove(number := trial.config["trial"]["number"])
                ended(left[number], trial.last_result.get("failure", ""))

            def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
                errors[trial.config["trial"]["number"]] = str(trial.get_error() or "its worker was lost")

            def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
                waiting()

            def __reduce__(self) -> Any:  # Tune pickles its callbacks, to restore a run.
                return tune.Callback, ()

        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        trainable = tune.with_resources(_trainable(shared, threads), {"cpu": threads, "gpu": gpus})
        for _ in attempts():
            points = [{"number": n, **grid[left[n].name].facts, "fold": left[n].fold} for n in sorted(open_numbers)]
            with tempfile.TemporaryDirectory() as scratch, environment(_TUNE):
                run = tune.RunConfig(
                    storage_path=scratch,
                    verbose=0,
                    callbacks=[Told(), *(_trackers(config) if config.track else ())],
                    failure_config=tune.FailureConfig(max_failures=TRIES - 1),
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                )
                search = tune.TuneConfig(
                    reuse_actors=True,
                    max_concurrent_trials=workers_worth_starting([trial.job for trial in left], sizes, left[0].until),
                    trial_dirname_creator=lambda trial: trial.trial_id,
                )
                space = {"trial": tune.grid_search(points)}
                tune.Tuner(trainable, param_space=space, tune_config=search, run_config=run).fit()
            if not open_numbers:
                return
        for number in sorted(open_numbers):
            ended(left[number], str(crashed("It", errors.get(number, "its worker was lost"))))
