"""`pulmo run`: a study file -> check -> pretrain -> extract -> a sweep for each task -> external cohorts -> report."""

from pulmo_ray.pipelines.run.driver import run

__all__ = ["run"]
