"""A private web server. Every request needs a token, and a Host header that names this server.

A page is at `/?token=TOKEN`, and all that it loads is below `/TOKEN/`. There are no cookies, which a browser would
also send to every other server on the same machine.
"""

import asyncio
import errno
import hmac
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import jinja2
from aiohttp import web
from pydantic import BaseModel, ValidationError

from pulmo_ray.base.errors import InputError, PulmoError
from pulmo_ray.base.log import log
from pulmo_ray.config.viewer import ServerOptions

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Form = TypeVar("Form", bound=BaseModel)

STATIC = Path(__file__).parent / "static"
_PAGES = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent / "pages"), autoescape=True)
_USUAL_PORT = 8750
_LOOPBACK = {"localhost", "127.0.0.1", "::1"}
_EVERY_ADDRESS = {"0.0.0.0", "::"}
_LARGEST_REQUEST = 64 * 2**20
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; worker-src blob:; "
    "style-src 'self' 'unsafe-inline'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Site:
    """What a server offers.

    Attributes:
        pages: For each token, the template of the page that it opens.
        routes: What those pages ask for. Their paths begin with `/{token}`.
    """

    pages: Mapping[str, str]
    routes: list[web.RouteDef]


def token_for(secret: str, *purpose: object) -> str:
    """Derive a token that is the same after every restart, and that tells nothing of another."""
    return hmac.new(secret.encode(), repr(purpose).encode(), "sha256").hexdigest()[:32]


async def form_of(request: web.Request, kind: type[Form]) -> Form:
    """Read a request's JSON body."""
    try:
        return kind.model_validate_json(await request.read())
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None


def _token_of(request: web.Request) -> str:
    return request.query.get("token", "") if request.path == "/" else request.path.split("/")[1]


def _host_of(address: str) -> str | None:
    try:
        return urlsplit(address).hostname
    except ValueError:
        return None


def _application(site: Site, hosts: set[str | None]) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if _host_of("//" + request.headers.get("Host", "")) not in hosts:
            return web.Response(status=403, text="This server has another name. Give this one to pulmo with --url.")
        given = _token_of(request).encode(errors="replace")
        if not any(hmac.compare_digest(given, token.encode()) for token in site.pages):
            return web.Response(status=403, text="This page is private. Open the whole link, with its token.")
        try:
            return await handler(request)
        except PulmoError as error:
            return web.json_response({"error": str(error)}, status=400 if error.exit_status == 2 else 422)

    async def page(request: web.Request) -> web.Response:
        token = _token_of(request)
        return web.Response(text=_PAGES.get_template(site.pages[token]).render(token=token), content_type="text/html")

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)

    files = {path.relative_to(STATIC).as_posix(): path for path in STATIC.rglob("*.*")}

    async def static(request: web.Request) -> web.StreamResponse:
        if (path := files.get(request.match_info["path"])) is None:
            raise web.HTTPNotFound
        return web.FileResponse(path)

    application = web.Application(middlewares=[guard], client_max_size=_LARGEST_REQUEST)
    application.on_response_prepare.append(add_headers)
    application.add_routes([web.get("/", page), web.get("/{token}/static/{path:.+}", static), *site.routes])
    return application


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, _USUAL_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(host, 0)
        raise InputError(f"Cannot listen on {host}: {error.strerror}. Give another --host or --port.") from error


@contextmanager
def serving(site: Site, options: ServerOptions) -> Iterator[Callable[[str], str]]:
    """Serve from a thread. Yield the function that gives a token's link."""
    if not (STATIC / "vendor" / "openseadragon.min.js").exists():
        raise InputError("This copy of pulmo_ray lacks OpenSeadragon. Install it with pip, which fetches that.")
    name = socket.gethostname() if options.host in _EVERY_ADDRESS else options.host
    hosts: set[str | None] = {*_LOOPBACK, name.lower(), _host_of(options.url or "//localhost")}
    with _listen(options.host, options.port) as listener:
        address = options.url or f"http://{f'[{name}]' if ':' in name else name}:{listener.getsockname()[1]}"
        runner = web.AppRunner(_application(site, hosts), access_log=None, logger=log, shutdown_timeout=2)
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()

        def call(coroutine: Any) -> None:
            asyncio.run_coroutine_threadsafe(coroutine, loop).result()

        try:
            call(runner.setup())
            call(web.SockSite(runner, listener).start())
            yield lambda token: f"{address.rstrip('/')}/?token={token}"
        finally:
            call(runner.cleanup())
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


def reach_notes(options: ServerOptions) -> list[str]:
    if options.host in _LOOPBACK:
        return []
    return ["Other machines can connect, and pulmo does not encrypt. docs/viewer.md shows how to add TLS."]


def wait_until_stopped() -> None:
    """Return on Ctrl-C or SIGTERM, which is how a server is meant to end."""
    with suppress(KeyboardInterrupt):
        threading.Event().wait()
