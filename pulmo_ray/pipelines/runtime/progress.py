"""One progress bar."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(label: str, unit: str, total: int | None = None) -> Any:
    """Redrawn in place on a terminal. In a log, such as a job's, it adds a line every half minute."""
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    layout = "{desc}: {percentage:3.0f}% {bar} {n:,}/{total:,}{unit}, {rate_noinv_fmt}, {remaining} left{postfix}"
    return tqdm(
        desc=label,
        total=total or 1,
        unit=f" {unit}",
        bar_format=layout if live else layout.replace(" {bar}", "") + "\n",
        mininterval=0.5 if live else 30,
        delay=0.5 if live else 30,
        smoothing=0.02,
        miniters=1,
        leave=live,
    )
