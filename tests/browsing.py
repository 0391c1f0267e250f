"""pulmo's servers as real processes, and Chromium to drive their pages."""

import json
import os
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest
from playwright.sync_api import sync_playwright

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def served(*arguments, links=1, port=0):
    """Run a command that serves. Yield its process, whose `links` are the addresses that it printed."""
    command = [sys.executable, "-m", "pulmo_ray", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.links = [process.stdout.readline().split()[-1] for _ in range(links)]
            yield process
        finally:
            process.terminate()
            process.communicate()


def fetch(link, path="", body=None, headers=(), **query):
    """Ask for a page, or with a `path` for what it loads. Return the status, and the body as JSON if it is that."""
    url = f"{link.replace('?token=', '')}/{path}?{urlencode(query)}" if path else link
    request = urllib.request.Request(url, body and json.dumps(body).encode(), dict(headers))
    try:
        response = _DIRECT.open(request, timeout=120)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        data = response.read()
    return response.status, json.loads(data) if response.headers.get_content_type() == "application/json" else data


@contextmanager
def chromium_page(width=1400, height=850):
    """Yield a page in Chromium. An error in a script, or a request to another machine, fails the test."""
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        page, faults = browser.new_page(viewport={"width": width, "height": height}), []
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("request", lambda r: r.url.startswith(("http://127.0.0.1", "blob:", "data:")) or faults.append(r.url))
        yield page
        browser.close()
    assert not faults


def shown(page):
    """Wait until a slide is on the screen."""
    page.wait_for_selector("#stage[data-shown]")


def photograph(page, name):
    """Keep a screenshot, if PULMO_SCREENSHOTS names a folder for them."""
    if folder := os.environ.get("PULMO_SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=f"{folder}/{name}.png")
