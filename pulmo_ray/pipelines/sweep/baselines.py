"""The baselines of a sweep, on its own folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pulmo_ray.base.predictions import Predictions
from pulmo_ray.cohort.covariates import design_matrix, read_covariates, read_sites
from pulmo_ray.cohort.splits import ROLES
from pulmo_ray.config.train import SweepConfig
from pulmo_ray.pipelines.train.plan import Task
from pulmo_ray.pipelines.train.results import Outputs, out_of_fold
from pulmo_ray.stats.baselines import as_outputs, as_scores, blend, linear_scores, within
from pulmo_ray.stats.comparison import compare, overall_rows
from pulmo_ray.stats.resampling import Resampler, estimate, fold_allowance
from pulmo_ray.stats.scores import headline_estimate, headline_metric

IMAGES = "images"
NAMES = ("site alone", "clinical alone", "images and clinical")


def baseline_file(name: str) -> str:
    return f"baselines/{name.replace(' ', '_')}.csv"


@dataclass(frozen=True)
class Baselines:
    task: Task
    sites: pd.Series | None
    covariates: pd.DataFrame

    @classmethod
    def of(cls, task: Task, config: SweepConfig) -> "Baselines":
        return cls(task, read_sites(task.cohort, config), read_covariates(task.cohort, config.covariates, config))

    def _scores(self, columns: pd.DataFrame, fold: int, *roles: str) -> np.ndarray:
        fitted = np.concatenate([self.task.rows(fold, role) for role in roles])
        return linear_scores(self.task.truth, design_matrix(columns, fitted), fitted)

    def _alone(self, columns: pd.DataFrame) -> Predictions:
        task, outputs = self.task, []
        for fold in range(task.folds):
            values = as_outputs(self._scores(columns, fold, "train", "val"))
            outputs.append({role: values[task.rows(fold, role)] for role in ROLES})
        return out_of_fold(task, outputs)

    def _combined(self, images: Sequence[Outputs]) -> Predictions:
        """Both models are fitted on training rows, and their weights on validation rows, where neither has an edge."""
        task, outputs = self.task, []
        for fold in range(task.folds):
            clinical = self._scores(self.covariates, fold, "train")
            # Without its own prior, which the model of images has already.
            clinical -= self._scores(pd.DataFrame({"": np.zeros(len(clinical))}), fold, "train")
            parts = {
                role: np.stack([as_scores(values), clinical[task.rows(fold, role)]])
                for role, values in images[fold].items()
            }
            weights = blend(task.truth.rows(task.rows(fold, "val")), parts["val"])
            outputs.append({role: as_outputs(np.tensordot(weights, own, 1)) for role, own in parts.items()})
        return out_of_fold(task, outputs)

    def predictions(self, images: Sequence[Outputs]) -> dict[str, Predictions]:
        """`images` has each fold's outputs of the model of images."""
        found = {} if self.sites is None else {"site alone": self._alone(self.sites.to_frame())}
        if len(self.covariates.columns):
            found |= {"clinical alone": self._alone(self.covariates), "images and clinical": self._combined(images)}
        return found

    def table(self, images: Predictions, others: dict[str, Predictions], resampler: Resampler) -> pd.DataFrame:
        """Each `difference` is the model of images minus the baseline."""
        models = {IMAGES: images} | others
        rows = {name: headline_estimate(found, resampler) for name, found in models.items()}
        if self.sites is not None:
            sites = pd.factorize(self.sites.set_axis(self.task.truth.sample)[images.sample], use_na_sentinel=False)[0]
            found = estimate(within(images, sites), images.cluster, resampler, fold_allowance(images.folds))
            rows["images, within sites"] = found.value[-1], found.low[-1], found.high[-1]
        table = pd.DataFrame(rows, ["value", "low", "high"]).T.rename_axis("model")
        table.insert(0, "metric", headline_metric(images))
        tests = compare(models, [headline_metric(images)], resampler, against_first=True)
        tests = overall_rows(tests).set_index("b")
        return table.join(tests[["difference", "p", "p_adjusted"]]).reset_index()
