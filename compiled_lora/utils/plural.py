"""Counts of things, for messages."""


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """As in "1 piece" and "1,024 pieces". Give `plural` if it is not the noun with an "s"."""
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"
