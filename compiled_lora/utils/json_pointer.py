"""Follows a JSON schema's `$ref`."""

import urllib.parse


def resolve(reference: str, root: object) -> object:
    """What a JSON pointer names, or None."""
    if not reference.startswith("#/"):
        return None
    for step in urllib.parse.unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        root = root.get(name) if isinstance(root, dict) else None
    return root
