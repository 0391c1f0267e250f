"""`pulmo extract`: slides -> reader tasks -> uint8 tiles -> encoder actors -> embeddings -> one shard a slide."""

from pulmo_ray.pipelines.extract.driver import run

__all__ = ["run"]
