"""Keeps what the load and unload routes have done, for an ingress that Ray has restarted.

It lies in the key-value store of the cluster's head, where Ray Serve keeps its own state. Ray has
only private names for that.
"""

import json
import uuid
from collections.abc import Mapping

from ray.experimental import internal_kv

from .replica import AdapterVersion


class SavedAdapters:
    """The adapters that have been given names, in one run of the server. Each call blocks."""

    def __init__(self, at_start: Mapping[str, str]) -> None:
        self._at_start = {name: AdapterVersion(name, path, 0) for name, path in at_start.items()}
        self._namespace = f"compiled_lora-{uuid.uuid4().hex}"

    def read(self) -> dict[str, AdapterVersion]:
        """By name: those of --lora-modules, with every load and unload applied."""
        adapters = dict(self._at_start)
        for key in internal_kv._internal_kv_list("", namespace=self._namespace):  # noqa: SLF001
            saved = internal_kv._internal_kv_get(key, namespace=self._namespace)  # noqa: SLF001
            if fields := json.loads(saved):
                adapters[key.decode()] = AdapterVersion(*fields)
            else:
                del adapters[key.decode()]
        return dict(sorted(adapters.items(), key=lambda item: item[1].version))

    def write(self, name: str, adapter: AdapterVersion | None) -> None:
        """Record a load, or with None an unload."""
        if adapter or name in self._at_start:
            saved = json.dumps(adapter)
            internal_kv._internal_kv_put(name, saved, namespace=self._namespace)  # noqa: SLF001
        else:
            internal_kv._internal_kv_del(name, namespace=self._namespace)  # noqa: SLF001

    def clear(self) -> None:
        """Leave nothing behind on a cluster that outlives the server."""
        internal_kv._internal_kv_del("", del_by_prefix=True, namespace=self._namespace)  # noqa: SLF001
