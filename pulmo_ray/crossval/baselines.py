"""The baselines of a sweep, on its own folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pulmo_ray.cohort.covariates import design_matrix, read_covariates, read_sites
from pulmo_ray.cohort.splits import ROLES
from pulmo_ray.config.train import SweepConfig
from pulmo_ray.crossval.clinical_models import blend, linear_scores
from pulmo_ray.crossval.plan import CrossValidationData
from pulmo_ray.crossval.results import Outputs, out_of_fold
from pulmo_ray.evaluation.comparison import compare
from pulmo_ray.evaluation.metrics import headline_estimate
from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import overall_rows

IMAGES = "images"
NAMES = ("site alone", "clinical alone", "images and clinical")


def baseline_file(name: str) -> str:
    return f"baselines/{name.replace(' ', '_')}.csv"


@dataclass(frozen=True)
class Baselines:
    data: CrossValidationData
    sites: pd.Series | None
    covariates: pd.DataFrame

    @classmethod
    def of(cls, data: CrossValidationData, config: SweepConfig) -> "Baselines":
        return cls(data, read_sites(data.cohort, config), read_covariates(data.cohort, config.covariates, config))

    def _scores(self, columns: pd.DataFrame, fold: int, *roles: str) -> np.ndarray:
        fitted = np.concatenate([self.data.rows(fold, role) for role in roles])
        return linear_scores(self.data.truth, design_matrix(columns, fitted), fitted)

    def _alone(self, columns: pd.DataFrame) -> Predictions:
        data, outputs = self.data, []
        for fold in range(data.folds):
            values = data.task.as_outputs(self._scores(columns, fold, "train", "val"))
            outputs.append({role: values[data.rows(fold, role)] for role in ROLES})
        return out_of_fold(data, outputs)

    def _combined(self, images: Sequence[Outputs]) -> Predictions:
        """Both models are fitted on training rows, and their weights on validation rows, where neither has an edge."""
        data, outputs = self.data, []
        for fold in range(data.folds):
            clinical = self._scores(self.covariates, fold, "train")
            # Without its own prior, which the model of images has already.
            clinical -= self._scores(pd.DataFrame({"": np.zeros(len(clinical))}), fold, "train")
            parts = {
                role: np.stack([data.task.as_scores(values), clinical[data.rows(fold, role)]])
                for role, values in images[fold].items()
            }
            weights = blend(data.truth.rows(data.rows(fold, "val")), parts["val"])
            outputs.append({role: data.task.as_outputs(np.tensordot(weights, own, 1)) for role, own in parts.items()})
        return out_of_fold(data, outputs)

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
            sites = pd.factorize(self.sites.set_axis(self.data.truth.sample)[images.sample], use_na_sentinel=False)[0]
            rows["images, within sites"] = headline_estimate(images, resampler, sites)
        table = pd.DataFrame(rows, ["value", "low", "high"]).T.rename_axis("model")
        table.insert(0, "metric", self.data.task.headline)
        tests = compare(models, [self.data.task.headline], resampler, against_first=True)
        tests = overall_rows(tests).set_index("b")
        return table.join(tests[["difference", "p", "p_adjusted"]]).reset_index()
