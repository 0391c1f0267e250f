"""`pulmo pretrain`: slides -> Ray Data -> tile shards -> Ray Train workers -> a LoRA adapter."""

from pulmo_ray.pipelines.pretrain.driver import run

__all__ = ["run"]
