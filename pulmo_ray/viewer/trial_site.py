"""The routes of `pulmo readers serve`. A reader is told of their open case alone, and never its real id or truth."""

import asyncio
import statistics
from typing import Any

from aiohttp import web

from pulmo_ray.base.errors import InputError, SlideError, WorkerError
from pulmo_ray.base.log import log
from pulmo_ray.slides.sources import Source
from pulmo_ray.viewer.server import Site, form_of
from pulmo_ray.viewer.slide_service import TILE_PATH, SlideService
from pulmo_ray.viewer.trial import Reading, Trial, Verdict


class _Routes:
    def __init__(self, trial: Trial, slides: SlideService) -> None:
        self.trial, self.slides = trial, slides
        self.readers = {trial.token(reader): reader for reader in trial.readers}

    def _reader(self, request: web.Request) -> str:
        if (reader := self.readers.get(request.match_info["token"])) is None:
            raise web.HTTPForbidden
        return reader

    async def _describe(self, source: Source) -> dict[str, Any] | None:
        """Open a slide. Why it fails goes to the organiser alone, since a file's name can tell the truth."""
        try:
            return await self.slides.describe(source)
        except (SlideError, InputError, WorkerError) as error:
            log.warning(f"{source.slide_id} cannot be shown: {error}")
            return None

    async def _slides(self, reading: Reading) -> list[dict[str, Any] | None]:
        return await asyncio.gather(*map(self._describe, self.trial.case(reading).slides))

    async def current(self, request: web.Request) -> web.Response:
        trial, reader = self.trial, self._reader(request)
        state: dict[str, Any] = {"reader": reader, "period": trial.period, "closed": trial.why_closed(reader)}
        state |= {"done": len(trial.answers(reader, trial.period)), "total": trial.total(reader, trial.period)}
        if reading := trial.current(reader):
            case, slides = trial.case(reading), await self._slides(reading)
            state["case"] = {"id": reading.blinded, "task": reading.task, "choices": case.choices, "slides": slides}
            if reading.condition == "assisted":
                state["case"]["suggestion"] = case.call
        return web.json_response(state)

    async def tile(self, request: web.Request) -> web.Response:
        reading, number = self.trial.current(self._reader(request)), int(request.match_info["slide"])
        if not reading or reading.blinded != request.match_info["case"]:
            raise web.HTTPForbidden
        try:
            return await self.slides.tile(self.trial.case(reading).slides[number], request)
        except (IndexError, SlideError, InputError):
            raise web.HTTPNotFound from None

    async def answer(self, request: web.Request) -> web.Response:
        reader, blinded, verdict = self._reader(request), request.match_info["case"], await form_of(request, Verdict)
        if (reading := self.trial.current(reader)) and reading.blinded == blinded:
            if verdict.diagnosis is None:
                if all(await self._slides(reading)):
                    raise InputError("The slides can be shown, so the case needs a diagnosis.")
            elif verdict.diagnosis not in self.trial.case(reading).choices or None in dict(verdict).values():
                raise InputError("An answer needs one of the diagnoses, a confidence and a time.")
        await asyncio.to_thread(self.trial.record, reader, blinded, verdict)
        return web.json_response({})

    def _progress_of(self, reader: str) -> dict[str, Any]:
        trial = self.trial
        answers = trial.answers(reader, trial.period)
        seconds = [answer.seconds for answer in answers if answer.seconds]
        return {
            "reader": reader,
            "token": trial.token(reader),
            "periods": [[len(trial.answers(reader, period)), trial.total(reader, period)] for period in (1, 2)],
            "unread": sum(answer.diagnosis is None for answer in answers),
            "seconds": statistics.median(seconds) if seconds else None,
            "last": max(answer.answered for answer in answers).isoformat() if answers else None,
            "closed": trial.why_closed(reader),
        }

    async def progress(self, request: web.Request) -> web.Response:
        if request.match_info["token"] != self.trial.token(None):
            raise web.HTTPForbidden
        readers = list(map(self._progress_of, self.trial.readers))
        return web.json_response({"period": self.trial.period, "readers": readers})


def trial_site(trial: Trial, slides: SlideService) -> Site:
    own = _Routes(trial, slides)
    routes = [
        web.get("/{token}/current", own.current),
        web.get(r"/{token}/cases/{case}/{slide:\d{1,4}}/" + TILE_PATH, own.tile),
        web.post("/{token}/cases/{case}", own.answer),
        web.get("/{token}/progress", own.progress),
    ]
    return Site(dict.fromkeys(own.readers, "read.html") | {trial.token(None): "progress.html"}, routes)
