"""Run jobs as trials of Ray Tune. What is finished is known from the jobs' own files, not from Tune's state."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from pulmo_ray.base.errors import TRIES, GpuFullError, InputError
from pulmo_ray.base.executor import Booking, Ended, Job
from pulmo_ray.pipelines.runtime.failures import crashed
from pulmo_ray.pipelines.runtime.nodes import attempts
from pulmo_ray.pipelines.runtime.session import enter_worker, environment

_TUNE = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_AIR_NEW_OUTPUT": "0",
}


def make_trackers(names: Sequence[str], experiment: str) -> list[Any]:
    if not names:
        return []
    from ray.air.integrations import mlflow, wandb

    makers: dict[str, Any] = {
        "mlflow": lambda: mlflow.MLflowLoggerCallback(experiment_name=experiment),
        "wandb": lambda: wandb.WandbLoggerCallback(project=experiment),
    }
    with environment(_TUNE):
        return [makers[name]() for name in dict.fromkeys(names)]


def _trainable(jobs: Sequence[Job], booking: Booking) -> Any:
    import ray
    from ray import tune

    shared = ray.put(jobs)

    class Fold(tune.Trainable):
        """A reused actor keeps its imports, and the small bags that it has opened."""

        def setup(self, config: dict[str, Any]) -> None:
            enter_worker()
            self.jobs = ray.get(shared)

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            return True

        def step(self) -> dict[str, Any]:
            try:
                return {"done": True} | self.jobs[self.config["trial"]["number"]].run(booking.threads)
            except InputError as error:  # It would only recur. After any other error, Tune tries on a new actor.
                return {"done": True, "failure": str(error), "is_gpu_full": isinstance(error, GpuFullError)}

    return tune.with_resources(Fold, {"cpu": booking.threads, "gpu": booking.gpus})


def run_on_tune(
    jobs: Sequence[Job], booking: Booking, ended: Ended, waiting: Callable[[], None], trackers: list[Any]
) -> None:
    from ray import tune

    unfinished, errors = set(range(len(jobs))), dict[int, BaseException | None]()

    class Reporter(tune.Callback):
        def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            number, failure = trial.config["trial"]["number"], trial.last_result.get("failure")
            unfinished.remove(number)
            kind = GpuFullError if trial.last_result.get("is_gpu_full") else InputError
            ended(number, kind(failure) if failure else None)

        def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            errors[trial.config["trial"]["number"]] = trial.get_error()

        def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
            waiting()

        def __reduce__(self) -> Any:  # Tune pickles its callbacks, to restore a run.
            return tune.Callback, ()

    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    trainable = _trainable(jobs, booking)
    for _ in attempts():
        points = [{"number": number, **jobs[number].facts} for number in sorted(unfinished)]
        with tempfile.TemporaryDirectory() as scratch, environment(_TUNE):
            run = tune.RunConfig(
                storage_path=scratch,
                verbose=0,
                callbacks=[Reporter(), *trackers],
                failure_config=tune.FailureConfig(max_failures=TRIES - 1),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            )
            search = tune.TuneConfig(
                reuse_actors=True,
                max_concurrent_trials=booking.at_once,
                trial_dirname_creator=lambda trial: trial.trial_id,
            )
            space = {"trial": tune.grid_search(points)}
            tune.Tuner(trainable, param_space=space, tune_config=search, run_config=run).fit()
        if not unfinished:
            return
    for number in sorted(unfinished):
        ended(number, crashed("It", errors.get(number) or "its worker was lost"))
