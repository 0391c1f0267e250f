"""`pulmo sweep`: store and labels -> configurations x folds on Ray Tune -> a choice in each fold -> tables, report."""

from pulmo_ray.pipelines.sweep.driver import run

__all__ = ["run"]
