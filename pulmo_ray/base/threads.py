"""Work on the next few items in threads while the present one is used."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(work: Callable[[Item], Result], items: Sequence[Item], ahead: int = 3) -> Iterator[Result]:
    """Yield `work(item)` in order. Unlike a pool's `map`, it holds only `ahead` results that wait to be used."""
    with ThreadPoolExecutor(ahead) as pool:
        pending = deque(pool.submit(work, item) for item in items[:ahead])
        for following in range(ahead, len(items) + ahead):
            if following < len(items):
                pending.append(pool.submit(work, items[following]))
            yield pending.popleft().result()
