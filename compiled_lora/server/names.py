"""The names under which adapters are served."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

from ..request import LoRARequest
from .messages import ApiError, Setup

_MAX_NAME = 256


class Names:
    """Safe on any thread. Each load takes a new id, so a failed reload cannot harm the old one."""

    def __init__(
        self, setup: Setup, add: Callable[[LoRARequest], object], remove: Callable[[int], object]
    ) -> None:
        self._base, self._add, self._remove = setup.model_names, add, remove
        self._root = Path(setup.lora_root).expanduser().resolve() if setup.lora_root else None
        self._loaded: dict[str, LoRARequest] = {}
        self._ids, self._lock = itertools.count(1), threading.Lock()
        self._turns: weakref.WeakValueDictionary[str, threading.Semaphore]
        self._turns = weakref.WeakValueDictionary()
        if self._root and not self._root.is_dir():
            raise ValueError(f"--lora-root {setup.lora_root} is not a folder")
        for name, path in setup.adapters:
            self._check_name(name, may_exist=False)
            self._register(name, path)

    def listed(self) -> dict[str, str]:
        return {name: str(lora.lora_path) for name, lora in self._loaded.copy().items()}

    def load(self, name: str, path: str, inplace: bool) -> None:
        with self._turn(name):
            self._check_name(name, may_exist=inplace)
            if self._root and (inside := self._under_root(path)) is None:
                raise ApiError(404, f"there is no adapter {path!r} under --lora-root", "lora_path")
            self._register(name, str(inside) if self._root else path)

    def unload(self, name: str) -> None:
        with self._turn(name):
            if (lora := self._loaded.pop(name, None)) is None:
                raise ApiError(404, f"no adapter is named {name!r}", "lora_name")
        self._remove(lora.lora_int_id)

    def find(self, name: str, param: str) -> LoRARequest:
        """Loads it from the root on first use."""
        if lora := self._loaded.get(name):
            return lora
        with self._turn(name):
            if name not in self._loaded:
                if os.path.isabs(name) or (folder := self._under_root(name)) is None:  # noqa: PTH117
                    raise ApiError(404, f"no model or adapter is named {name!r}", param)
                self._check_name(name, may_exist=False)
                self._register(name, str(folder))
            return self._loaded[name]

    def remove_if_stale(self, loras: Sequence[LoRARequest]) -> None:
        """A request that raced with an unload has registered the id again."""
        for lora in loras:
            if self._loaded.get(lora.lora_name) is not lora:
                self._remove(lora.lora_int_id)

    def _turn(self, name: str) -> threading.Semaphore:
        with self._lock:
            return self._turns.setdefault(name, threading.Semaphore())

    def _check_name(self, name: str, *, may_exist: bool) -> None:
        if not (0 < len(name) <= _MAX_NAME and name.isprintable()):
            raise ApiError(400, f"a name is 1 to {_MAX_NAME} printable characters", "lora_name")
        if name in self._base or (name in self._loaded and not may_exist):
            advice = "" if name in self._base else ": set load_inplace to replace it"
            raise ApiError(400, f"the name {name!r} is taken{advice}", "lora_name")

    def _register(self, name: str, path: str) -> None:
        from ..adapters import files  # it imports torch, which the engine's start must do first

        try:
            files.locate(path)
        except files.UnreadableError as error:
            status = 400 if os.path.exists(path) else 404  # noqa: PTH110
            raise ApiError(status, str(error), "lora_path") from error
        lora = LoRARequest(name, next(self._ids), path)
        self._add(lora)
        old, self._loaded[name] = self._loaded.get(name), lora
        if old:
            self._remove(old.lora_int_id)

    def _under_root(self, path: str) -> Path | None:
        """None unless the folder, and every file in it, really lies under the root."""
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
