"""`pulmo check`: slides -> a row, a mask and a preview of each -> findings and a contact sheet."""

from pulmo_ray.pipelines.check.driver import run

__all__ = ["run"]
