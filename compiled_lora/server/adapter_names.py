"""The names under which adapters are served."""

import itertools
import os
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

from ..api.lora_request import LoRARequest
from ..engine.loop import EngineLoop
from ..errors import ConfigError
from .messages import ApiError, ServingConfig

_MAX_NAME = 256


class AdapterNames:
    """Maps names to the engine's adapter ids. Safe on any thread.

    Each load takes a new id, so a failed reload cannot harm the adapter that has the name.
    """

    def __init__(self, config: ServingConfig, engine: EngineLoop) -> None:
        self._engine = engine
        self._base_names = config.model_names
        self._root = Path(config.lora_root).expanduser().resolve() if config.lora_root else None
        self._loaded: dict[str, LoRARequest] = {}
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        self._name_locks: weakref.WeakValueDictionary[str, threading.Semaphore]
        self._name_locks = weakref.WeakValueDictionary()
        if self._root and not self._root.is_dir():
            raise ConfigError(f"--lora-root {config.lora_root} is not a folder")
        for name, path in config.adapters.items():
            self._check_name(name, may_exist=False)
            self._register(name, path)

    def paths(self) -> dict[str, str]:
        return {name: str(lora.lora_path) for name, lora in self._loaded.copy().items()}

    def load(self, name: str, path: str, inplace: bool) -> None:
        with self._lock_for(name):
            self._check_name(name, may_exist=inplace)
            if self._root and (inside := self._under_root(path)) is None:
                raise ApiError(404, f"there is no adapter {path!r} under --lora-root", "lora_path")
            self._register(name, str(inside) if self._root else path)

    def unload(self, name: str) -> None:
        with self._lock_for(name):
            if (lora := self._loaded.pop(name, None)) is None:
                raise ApiError(404, f"no adapter is named {name!r}", "lora_name")
        self._engine.remove_lora(lora.lora_int_id)

    def find(self, name: str, param: str) -> LoRARequest:
        """The adapter of this name, which is loaded from the root on first use."""
        if lora := self._loaded.get(name):
            return lora
        with self._lock_for(name):
            if name not in self._loaded:
                if os.path.isabs(name) or (folder := self._under_root(name)) is None:  # noqa: PTH117
                    raise ApiError(404, f"no model or adapter is named {name!r}", param)
                self._check_name(name, may_exist=False)
                self._register(name, str(folder))
            return self._loaded[name]

    def remove_if_stale(self, loras: Sequence[LoRARequest]) -> None:
        """Forget the ids that a request has registered again, having raced with an unload."""
        for lora in loras:
            if self._loaded.get(lora.lora_name) is not lora:
                self._engine.remove_lora(lora.lora_int_id)

    def _lock_for(self, name: str) -> threading.Semaphore:
        with self._lock:
            return self._name_locks.setdefault(name, threading.Semaphore())

    def _check_name(self, name: str, *, may_exist: bool) -> None:
        if not (0 < len(name) <= _MAX_NAME and name.isprintable()):
            raise ApiError(400, f"a name is 1 to {_MAX_NAME} printable characters", "lora_name")
        if name in self._base_names or (name in self._loaded and not may_exist):
            advice = "" if name in self._base_names else ": set load_inplace to replace it"
            raise ApiError(400, f"the name {name!r} is taken{advice}", "lora_name")

    def _register(self, name: str, path: str) -> None:
        # These import torch, which the engine's start must be the first to do.
        from ..adapters.peft.files import UnreadableError
        from ..adapters.sources import open_source

        try:
            open_source(path)
        except UnreadableError as error:
            status = 400 if os.path.exists(path) else 404  # noqa: PTH110
            raise ApiError(status, str(error), "lora_path") from error
        lora = LoRARequest(name, next(self._ids), path)
        self._engine.add_lora(lora)
        old = self._loaded.get(name)
        self._loaded[name] = lora
        if old:
            self._engine.remove_lora(old.lora_int_id)

    def _under_root(self, path: str) -> Path | None:
        """The folder at this path, if it and every file in it really lie under the root."""
        if self._root is None:
            return None
        try:
            folder = (self._root / path).resolve(strict=True)
            inside = folder.is_relative_to(self._root) and all(
                entry.resolve().is_relative_to(self._root) for entry in folder.iterdir()
            )
        except (OSError, ValueError, RuntimeError):
            return None
        return folder if inside else None
