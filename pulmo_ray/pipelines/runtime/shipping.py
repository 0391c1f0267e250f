"""Get weights to the nodes of a cluster, once each. Workers then need neither the hub nor its token."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pulmo_ray.base.cache import NodeCache
from pulmo_ray.pipelines.runtime.session import is_private

_WEIGHTS_CACHE = NodeCache("weights", 40)


@dataclass(frozen=True)
class Shipment:
    files: tuple[Path, ...]
    digest: str
    size: int
    references: list[Any] | None

    @classmethod
    def of(cls, files: Sequence[Path], digest: str) -> "Shipment":
        import ray

        references = None if is_private() else [ray.put(np.fromfile(file, np.uint8)) for file in files]
        return cls(tuple(files), digest, sum(file.stat().st_size for file in files), references)

    @contextmanager
    def received(self) -> Iterator[tuple[Path, ...]]:
        """The files, on this node."""
        import ray

        references = self.references
        if references is None:
            yield self.files
            return

        def fill(folder: Path) -> None:
            for name, reference in zip(names, references, strict=True):
                ray.get(reference).tofile(folder / name)

        names = [f"{index}-{file.name}" for index, file in enumerate(self.files)]
        with _WEIGHTS_CACHE.hold(repr((self.digest, names)), self.size, fill) as folder:
            yield tuple(folder / name for name in names)
