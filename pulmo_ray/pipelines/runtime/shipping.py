"""Get an encoder's weights to the nodes of a cluster, once each. Workers then need neither the hub nor its token."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pulmo_ray.base.cache import NodeCache
from pulmo_ray.encoders.resolve import Encoder
from pulmo_ray.pipelines.runtime.session import is_private

_WEIGHTS_CACHE = NodeCache("weights", 40)


@dataclass(frozen=True)
class Shipment:
    encoder: Encoder
    size: int
    references: list[Any] | None

    @classmethod
    def of(cls, encoder: Encoder) -> "Shipment":
        import ray

        references = None if is_private() else [ray.put(np.fromfile(file, np.uint8)) for file in encoder.files]
        return cls(encoder, sum(file.stat().st_size for file in encoder.files), references)

    @contextmanager
    def received(self) -> Iterator[Encoder]:
        """The encoder, with its files on this node."""
        import ray

        references = self.references
        if references is None:
            yield self.encoder
            return

        def fill(folder: Path) -> None:
            for file, reference in zip(self.encoder.files, references, strict=True):
                ray.get(reference).tofile(folder / file.name)

        key = repr((self.encoder.digest, [file.name for file in self.encoder.files]))
        with _WEIGHTS_CACHE.hold(key, self.size, fill) as folder:
            yield replace(self.encoder, files=tuple(folder / file.name for file in self.encoder.files))
