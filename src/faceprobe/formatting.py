"""Formats a count with its singular or plural noun, for log and error messages."""


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Format `count` with its noun, as in "1 pair" or "1,200 pairs".

    Args:
        count: The number of items.
        singular: The noun for one item.
        plural: The noun for any other number. Default: `singular` with an "s".
    """
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
