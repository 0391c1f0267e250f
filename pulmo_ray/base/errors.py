"""The errors that users see. Each message names the file, the cause and the remedy."""

import difflib
from collections.abc import Iterable

TRIES = 3
CRASHED = f"its worker crashed {TRIES} times while on this slide (a fault in a decoder, or too little memory)"


class PulmoError(Exception):
    """A failure that is reported as one message, without a traceback."""

    exit_status = 1


class InputError(PulmoError):
    """The command cannot run as given."""

    exit_status = 2


class CacheError(InputError):
    """A node's cache cannot be written. That is no fault of any one slide."""


class GpuFullError(InputError):
    """A fit ran out of a GPU's memory. It is tried again only on a larger share."""


class OutageError(PulmoError):
    """Storage stopped answering or filled up. Finished work is kept, and running again resumes."""


class WorkerError(PulmoError):
    """Work crashed each time that it was tried. The log has the whole cause."""


class SlideError(PulmoError):
    """One slide cannot be used; the rest of the cohort goes on."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or else lists them."""
    names = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    return f"Did you mean '{names[nearest[0]]}'?" if nearest else f"Choose from: {format_list(names.values(), 25)}."


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items, and say how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def pluralize(count: int, one: str, more: str = "") -> str:
    """Give a count its noun, and any verb that must agree: `pluralize(n, "slide has", "slides have")`."""
    return f"1 {one}" if count == 1 else f"{count:,} {more or one + 's'}"
