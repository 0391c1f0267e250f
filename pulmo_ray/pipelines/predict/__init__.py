"""`pulmo predict`: slides -> features under each model's recipe -> bags -> calls and heatmaps."""

from pulmo_ray.pipelines.predict.driver import run

__all__ = ["run"]
