"""Answers a page's questions about a slide, with a pool of reader processes."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from aiohttp import web

from pulmo_ray.base.allocation import usable_cpus
from pulmo_ray.base.errors import SlideError, WorkerError
from pulmo_ray.slides.sources import Source
from pulmo_ray.slides.staging import staged
from pulmo_ray.viewer import deep_zoom
from pulmo_ray.viewer.workers import Workers

Result = TypeVar("Result")
TILE_PATH = r"{level:\d{1,2}}/{column:\d{1,5}}/{row:\d{1,5}}.jpg"
_MOST_READERS = 8


class SlideService:
    def __init__(self, readers: Workers, cache_gb: float) -> None:
        self._readers, self._cache_gb = readers, cache_gb
        self._crashes = Counter[str]()

    async def _read(self, function: Callable[..., Result], source: Source, *arguments: Any) -> Result:
        """Ask a reader. A crash also ends other slides' requests, so only a second calls for the next decoder."""
        while True:
            crashes = self._crashes[source.url]
            where = deep_zoom.SlideFiles(source.files, self._cache_gb, crashes // 2)
            try:
                return await self._readers.run(function, where, *arguments)
            except WorkerError:
                if crashes >= 8:
                    raise
                self._crashes[source.url] = max(self._crashes[source.url], crashes + 1)

    def _download(self, source: Source) -> None:
        with staged(source.files, self._cache_gb):
            pass

    async def describe(self, source: Source) -> dict[str, Any]:
        """Open a slide. One in a bucket is copied by a thread first, so that no reader has to wait for it."""
        if not source.files:
            raise SlideError(f"it is no longer at {source.url}. If it has moved, give its folder with --slides")
        await asyncio.to_thread(self._download, source)
        return await self._read(deep_zoom.describe, source, source.mpp, source.fallback_mpp)

    async def tile(self, source: Source, request: web.Request) -> web.Response:
        place = (int(request.match_info[name]) for name in ("level", "column", "row"))
        return web.Response(body=await self._read(deep_zoom.tile, source, *place), content_type="image/jpeg")

    async def square(self, source: Source, request: web.Request) -> web.Response:
        place = (int(request.match_info[name]) for name in ("x", "y", "side"))
        return web.Response(body=await self._read(deep_zoom.square, source, *place), content_type="image/jpeg")


@contextmanager
def slide_service(cache_gb: float) -> Iterator[SlideService]:
    with Workers(min(usable_cpus(), _MOST_READERS), deep_zoom.warm_up) as readers:
        readers.start()
        yield SlideService(readers, cache_gb)
