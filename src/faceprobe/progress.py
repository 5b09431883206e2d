"""Progress bars that appear only after two seconds of work."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def create_progress_bar(
    description: str, total: int | None, items: Iterable[Any] | None = None
) -> tqdm:
    """Create a tqdm progress bar that appears after two seconds and is erased when it closes.

    Args:
        description: The label before the bar.
        total: The number of steps. None for the length of `items`, if that is known.
        items: An iterable that advances the bar as it is consumed. If None, the caller must call
            the bar's `update` method.
    """
    redraw_seconds = 0.2 if sys.stderr.isatty() else 15  # A log file retains every redraw.
    return tqdm(
        items, description, total, leave=False, delay=2, mininterval=redraw_seconds, unit=""
    )


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Iterable[T]:
    """Wrap an iterable in a progress bar.

    Args:
        items: The iterable.
        description: The label before the bar.
        total: The number of items, if `items` has no length.
    """
    return create_progress_bar(description, total, items)
