"""One progress bar."""

import sys
from typing import Any

from tqdm import tqdm

from pulmo_ray.base.outcome import say

_LAYOUT = "{desc}: {percentage:3.0f}% {bar} {n:,}/{total:,}{unit}, {rate_noinv_fmt}, {remaining} left{postfix}"


class _Lines:
    """Each drawing of the bar as a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            say(text.strip())


def progress_bar(label: str, unit: str, total: int | None = None) -> Any:
    """Redrawn in place on a terminal. In a log, such as a job's, it adds a line every half minute."""
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=label,
        total=total or 1,
        unit=f" {unit}",
        file=sys.stderr if live else _Lines(),
        bar_format=_LAYOUT if live else _LAYOUT.replace(" {bar}", ""),
        mininterval=0.5 if live else 30,
        maxinterval=60,
        delay=0.5 if live else 30,
        smoothing=0.02,
        miniters=1,
        leave=live,
    )
