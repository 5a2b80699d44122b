"""Seeded damage to JSON, for fuzzing what reads it. FUZZ_ROUNDS makes the tests run longer."""

import json
import os
import random

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))
DEEP = "[" * 100_000 + "]" * 100_000
_VALUES = [
    *("null", "true", "0", "-1.5", "1e999", "NaN", "9" * 5000, "[]", "{}", '[["a", "b"]]', DEEP),
    *('""', '"\\ud800"', '"\\u0000"', '"a\\nb"', '"../a"', '"/"', '"base"', f'"{"x" * 5000}"'),
    *("[" * depth + "]" * depth for depth in (800, 900, 950)),
    '{"a":' * 900 + "1" + "}" * 900,
]
_MARK = "@@"


def _with_mark(value, rng):
    """A copy in which one value or key, at any depth, is the mark."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return _MARK
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy = value.copy()
    if isinstance(value, dict) and rng.random() < 0.3:
        copy[_MARK] = copy.pop(key)
    else:
        copy[key] = _with_mark(value[key], rng)
    return copy


def damaged(value):
    """Yields `value` as JSON, each time with an odd value or key in it, or with other bytes."""
    rng = random.Random(0)
    for _ in range(ROUNDS):
        if rng.random() < 0.7:
            text = json.dumps(_with_mark(value, rng))
            yield text.replace(f'"{_MARK}"', rng.choice(_VALUES)).encode()
        else:
            data = json.dumps(value).encode()
            start = rng.randrange(len(data))
            end = start + rng.choice([0, 1, 5, len(data)])
            yield data[:start] + rng.randbytes(rng.randrange(3)) + data[end:]
