"""The routes of `pulmo view`. A request names a list, a case or a slide, and never a path."""

import asyncio
import importlib
import mimetypes
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field

from pulmo_ray.base import storage
from pulmo_ray.base.cache import cache_home
from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.base.names import base_name, is_file_name
from pulmo_ray.config.viewer import ViewConfig
from pulmo_ray.slides.sources import CORRECTED_MASK, Source
from pulmo_ray.viewer.case_lists import Folder, KnownSlide
from pulmo_ray.viewer.review import Notes, save_mask
from pulmo_ray.viewer.server import Site, form_of, token_for
from pulmo_ray.viewer.slide_service import TILE_PATH, SlideService, slide_service
from pulmo_ray.viewer.workers import Workers

_LAYERS = "pulmo_ray.viewer.layers"
_REPORT_POLICY = "default-src 'none'; img-src 'self' data:; style-src 'unsafe-inline'; frame-ancestors 'none'"


class _Note(BaseModel):
    note: str = Field(max_length=10_000)


class _Drawing(BaseModel):
    png: str


def _layer(function: str, *arguments: Any) -> Any:
    """Call a function of `layers`, whose imports are too heavy for the server itself."""
    return getattr(importlib.import_module(_LAYERS), function)(*arguments)


class _Routes:
    def __init__(self, folder: Folder, slides: SlideService, painter: Workers, modeller: Workers) -> None:
        self.folder, self.config = folder, folder.config
        self.slides, self.painter, self.modeller = slides, painter, modeller
        beside = storage.parent(folder.url) if storage.stat(folder.url) else folder.url
        self.notes = Notes(self.config.notes or storage.join(beside, "review_notes.csv"))
        self._sources: dict[tuple[str, str], Source] = {}

    async def _case(self, request: web.Request) -> tuple[str, str]:
        name, case = request.query.get("list", ""), request.query.get("case", "")
        if case not in (await asyncio.to_thread(self.folder.cases, name)).bags:
            raise InputError(f"There is no case '{case}'.")
        return name, case

    async def _source(self, request: web.Request, afresh: bool = False) -> Source:
        key = request.query.get("list", ""), request.query.get("slide", "")
        if afresh or key not in self._sources:
            self._sources[key] = await asyncio.to_thread(self.folder.source, *key)
        return self._sources[key]

    async def lists(self, request: web.Request) -> web.Response:
        lists, report = list(self.folder.lists), self.folder.report_of("")
        return web.json_response({"title": base_name(self.folder.url), "lists": lists, "report": report})

    async def cases(self, request: web.Request) -> web.Response:
        name = request.query.get("list", "")
        found, notes = await asyncio.to_thread(self.folder.cases, name), await asyncio.to_thread(self.notes.of, name)
        if found.saved_maps or found.maps:
            (self.painter if found.saved_maps else self.modeller).start()
        rows = zip(found.table.index, found.table.to_numpy().tolist(), found.errors().tolist(), strict=True)
        cases = [
            {"id": case, "cells": cells, "slides": found.bags[case], "isError": is_error, "note": notes.get(case, "")}
            for case, cells, is_error in rows
        ]
        facts = {
            "remark": found.remark,
            "hasMaps": bool(found.saved_maps or found.maps),
            "report": self.folder.report_of(name),
        }
        return web.json_response({"columns": list(found.table), "cases": cases, **facts})

    async def slide(self, request: web.Request) -> web.Response:
        found = await asyncio.to_thread(self.folder.cases, request.query.get("list", ""))
        known = found.slides.get(request.query.get("slide", ""), KnownSlide())
        try:
            facts = await self.slides.describe(await self._source(request, afresh=True))
        except (SlideError, InputError) as error:
            facts = {"problem": str(error).rstrip(".")}
        return web.json_response(facts | {"status": known.status, "reason": known.reason})

    async def tile(self, request: web.Request) -> web.Response:
        return await self.slides.tile(await self._source(request), request)

    async def square(self, request: web.Request) -> web.Response:
        return await self.slides.square(await self._source(request), request)

    def _mask_url(self, source: Source) -> str:
        """Say where a slide's corrected mask is kept."""
        if not self.config.masks or source.is_corrected:
            return source.url + CORRECTED_MASK
        if not is_file_name(source.slide_id):
            raise InputError(f"The id '{source.slide_id}' cannot name a file.")
        return storage.join(self.config.masks, f"{source.slide_id}.png")

    async def masks(self, request: web.Request) -> web.Response:
        source, found = await self._source(request, afresh=True), self.folder.cases(request.query.get("list", ""))
        mask = await asyncio.to_thread(storage.stat, self._mask_url(source)) or source.mask
        if not mask and found.masks:
            mask = await asyncio.to_thread(storage.stat, storage.join(found.masks, f"{source.slide_id}.png"))
        arguments = replace(source, mask=mask), found.tissue, self.config.cache_gb
        return web.json_response({"layers": await self.painter.run(_layer, "mask_layers", *arguments)})

    async def maps(self, request: web.Request) -> web.Response:
        name, case = await self._case(request)
        found, slide = self.folder.cases(name), request.query.get("slide", "")
        if slide in (bag := found.bags[case]) and found.saved_maps.keys() >= set(bag):
            urls = [found.saved_maps[own] for own in bag]
            return web.json_response(await self.painter.run(_layer, "saved_map_layers", urls, bag.index(slide)))
        if not found.maps or slide not in bag:
            raise InputError("This case has no map.")
        fold = found.maps.fold
        if found.maps.is_cross_validated:
            if not (stated := found.table["fold"][case] if "fold" in found.table else "0").isdecimal():
                raise InputError("It is not known which fold tested this case, so no map is made.")
            fold = int(stated)
        return web.json_response(await self.modeller.run(_layer, "map_layers", found.maps, bag, slide, fold))

    async def save_note(self, request: web.Request) -> web.Response:
        form = await form_of(request, _Note)
        await asyncio.to_thread(self.notes.save, *await self._case(request), form.note)
        return web.json_response({"path": self.notes.url})

    async def save_mask(self, request: web.Request) -> web.Response:
        form, source = await form_of(request, _Drawing), await self._source(request, afresh=True)
        await self.slides.describe(source)
        await asyncio.to_thread(save_mask, url := self._mask_url(source), form.png)
        return web.json_response({"path": url, "needsFlag": url != source.url + CORRECTED_MASK})

    async def report(self, request: web.Request) -> web.Response:
        if (file := self.folder.report_file(request.match_info["path"])) is None:
            raise web.HTTPNotFound
        data, kind = await asyncio.to_thread(storage.read_if_there, file.url), mimetypes.guess_type(file.url)[0]
        return web.Response(body=data, content_type=kind, headers={"Content-Security-Policy": _REPORT_POLICY})


def _token(folder: str) -> str:
    """Make the token of this user and folder. It lasts, so that bookmarks do."""
    if not (secret := storage.read_if_there(url := str(cache_home() / "viewer-secret"))):
        storage.write(url, secret := secrets.token_hex().encode())
    return token_for(secret.decode(), folder)


@contextmanager
def view_site(config: ViewConfig) -> Iterator[Site]:
    with (
        slide_service(config.cache_gb) as slides,
        Workers(1, partial(importlib.import_module, _LAYERS)) as painter,
        Workers(1, partial(_layer, "warm_up")) as modeller,
    ):
        own = _Routes(Folder(config), slides, painter, modeller)
        routes = [
            web.get("/{token}/lists", own.lists),
            web.get("/{token}/cases", own.cases),
            web.get("/{token}/slide", own.slide),
            web.get("/{token}/tiles/" + TILE_PATH, own.tile),
            web.get(r"/{token}/square/{x:-?\d{1,7}}/{y:-?\d{1,7}}/{side:\d{1,5}}.jpg", own.square),
            web.get("/{token}/masks", own.masks),
            web.get("/{token}/maps", own.maps),
            web.get("/{token}/report/{path:.+}", own.report),
            web.post("/{token}/note", own.save_note),
            web.post("/{token}/mask", own.save_mask),
        ]
        yield Site({_token(config.folder): "view.html"}, routes)
