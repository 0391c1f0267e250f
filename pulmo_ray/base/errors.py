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


class OutageError(PulmoError):
    """Storage stopped answering or filled up. Finished work is kept, and running again resumes."""


class SlideError(PulmoError):
    """One slide cannot be used; the rest of the cohort goes on."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    return f"Did you mean '{names[nearest[0]]}'?" if nearest else f"Choose from: {some(names.values(), 25)}."


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def many(count: int, one: str, more: str = "") -> str:
    """A count with its noun, and with any verb that must agree: `many(n, "slide has", "slides have")`."""
    return f"1 {one}" if count == 1 else f"{count:,} {more or one + 's'}"
