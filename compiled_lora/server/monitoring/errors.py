"""Counts errors by adapter in the HTTP process, since most of them never reach the engine."""

import posixpath
from collections import Counter

from ..config import ServingConfig
from .exposition import Exposition
from .labels import BASE, OTHER, ByAdapter


class ErrorCounts:
    """By adapter and status. A name gets a label only once it is known to mean an adapter."""

    def __init__(self, config: ServingConfig) -> None:
        self._config = config
        self._by_adapter = ByAdapter(config.monitoring.max_adapter_labels, Counter[int])

    def observe(self, model: str | None, status: int) -> None:
        """Take in a response to a request that has named this model, or none."""
        name = self._name_of(model)
        if 200 <= status < 300 or name in self._config.adapters:
            self._by_adapter.use(name)
        if status >= 400:
            self._by_adapter.find(name)[status] += 1

    def metrics(self) -> bytes:
        page = Exposition(self._config.monitoring.metrics_prefix, self._config.model_names[0])
        values = {
            page.labels(lora_name=name, status=status): count
            for name, by_status in self._by_adapter.values.items()
            for status, count in by_status.items()
        }
        page.add("lora_request_errors_total", "HTTP requests that were refused or failed.", values)
        return page.encode()

    def _name_of(self, model: str | None) -> str:
        if not model:
            return OTHER
        if model in self._config.model_names:
            return BASE
        if self._config.lora_root and model not in self._config.adapters:
            return posixpath.normpath(model)  # a folder has many spellings
        return model
