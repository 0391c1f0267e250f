"""`pulmo train`: store and labels -> samples and folds -> one fit a fold -> out-of-fold predictions and the model."""

from pulmo_ray.pipelines.train.driver import run

__all__ = ["run"]
