"""Get weights to the nodes of a cluster, once each. Workers then need neither the hub nor its token."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pulmo_ray.base.cache import NodeCache
from pulmo_ray.pipelines.runtime.session import is_private, put_shared

_WEIGHTS_CACHE = NodeCache("weights", 40)


@dataclass(frozen=True)
class SharedWeights:
    """Files of weights, and where other nodes need them, `references` that fetch their content."""

    files: tuple[Path, ...]
    digest: str
    size: int
    references: list[Any] | None

    @classmethod
    def of(cls, files: Sequence[Path], digest: str) -> "SharedWeights":
        references = None if is_private() else [put_shared(np.fromfile(file, np.uint8)) for file in files]
        return cls(tuple(files), digest, sum(file.stat().st_size for file in files), references)

    @contextmanager
    def received(self) -> Iterator[tuple[Path, ...]]:
        """Make the files available on this node."""
        references = self.references
        if references is None:
            yield self.files
            return

        def fill(folder: Path) -> None:
            for name, reference in zip(names, references, strict=True):
                reference().tofile(folder / name)

        names = [f"{index}-{file.name}" for index, file in enumerate(self.files)]
        with _WEIGHTS_CACHE.hold(repr((self.digest, names)), self.size, fill) as folder:
            yield tuple(folder / name for name in names)
