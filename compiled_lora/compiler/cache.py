"""The compile cache: entries of files that appear whole or not at all.

    ROOT/v1/KEY/manifest.json     the key's ingredients, and each file's SHA-256
    ROOT/v1/KEY/...               the files
    ROOT/v1/KEY.lock              held, with flock, by whoever builds or removes the entry
    ROOT/v1/KEY.partial-*/        an entry being written or removed; never read

Each format has its own folder, so one release never reads or removes another format's entries.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Final, NamedTuple, TypeAlias, TypeGuard, TypeVar

from ..errors import ConfigError
from ..utils.strict_json import parse_json
from .ingredients import Ingredients, differences
from .lock import LockState, locking

logger = logging.getLogger(__name__)

FORMAT: Final = 1
LOCK_TIMEOUT_SECONDS: Final = 1200
"""How long a start waits for another process's compile, before it takes that for stuck."""
_MANIFEST = "manifest.json"
_MAX_DIFFERENCES_SHOWN = 8
_KEY = re.compile(r"[0-9a-f]{32}")

Files: TypeAlias = dict[str, bytes]
"""By their path within an entry."""
_T = TypeVar("_T")


class DamagedError(Exception):
    """An entry is not as it was written."""


class Summary(NamedTuple):
    """What `cache list` shows of an entry."""

    key: str
    ingredients: Ingredients
    """Empty if the manifest is damaged."""
    size: int
    last_used: float


class _Manifest(NamedTuple):
    """What an entry was built from, and what it should hold."""

    ingredients: Ingredients
    checksums: Mapping[str, str]

    def to_dict(self) -> dict[str, object]:
        return {
            "format": FORMAT,
            "ingredients": dict(self.ingredients),
            "files": self.checksums,
            "checksum": key_of(self.checksums),
        }


def default_root() -> Path:
    """Where the cache is, unless a setting says."""
    if chosen := os.environ.get("COMPILED_LORA_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "compiled_lora"


def key_of(ingredients: Ingredients) -> str:
    """The name of the entry that these ingredients make."""
    return _checksum(json.dumps(dict(ingredients), sort_keys=True).encode())[:32]


class Cache:
    """A folder of compiled code, which any number of processes may use at once."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = Path(default_root() if root is None else root).expanduser().absolute()
        self._folder = self.root / f"v{FORMAT}"
        for folder in (self.root, self._folder):
            if os.path.exists(folder):  # noqa: PTH110 (Path.exists raises if it may not look)
                _refuse_if_open_to_others(folder)
                if not folder.is_dir():
                    raise ConfigError(f"the compile cache {folder} is not a folder")

    def fetch(
        self, ingredients: Ingredients, build: Callable[[], Files], load: Callable[[Files], _T]
    ) -> _T:
        """Load the entry, building it first if need be. Processes that miss together build once."""
        key = key_of(ingredients)
        # Without the lock, an entry that is being replaced may look damaged: so say nothing yet.
        with contextlib.suppress(DamagedError, OSError):
            return self._load(key, load)
        with self._locked(key) as writable:
            try:
                return self._load(key, load)
            except FileNotFoundError:
                logger.info("compile cache miss: %s", self.explain(ingredients))
            except (DamagedError, OSError) as error:
                logger.warning("compile cache entry %s is damaged; rebuilding it: %s", key, error)
            files = build()
            loaded = load(files)
            if writable:
                self._write(key, ingredients, files)
            return loaded

    def is_empty(self) -> bool:
        return not any(self._folder.glob(f"*/{_MANIFEST}"))

    def holds(self, key: str) -> bool:
        return os.access(self._folder / key / _MANIFEST, os.R_OK)

    def read(self, key: str, only: str | None = None) -> Files:
        """An entry's files, or just one, checked. Raises FileNotFoundError if it is not there."""
        entry = self._folder / key
        _refuse_if_open_to_others(entry)
        files = {}
        checksums = self._read_manifest(key).checksums
        for name in [only] if only else checksums:
            files[name] = _read(entry, name)
            if _checksum(files[name]) != checksums.get(name):
                raise DamagedError(f"{name} does not match its checksum")
        return files

    def entries(self) -> list[Summary]:
        """Every entry, the most recently used first."""
        found = []
        for entry in self._folder.glob("*"):
            if _KEY.fullmatch(entry.name):
                ingredients: Ingredients = {}
                with contextlib.suppress(DamagedError):
                    ingredients = self._read_manifest(entry.name).ingredients
                with contextlib.suppress(FileNotFoundError):  # removed while we looked
                    size = sum(path.stat().st_size for path in entry.rglob("*") if path.is_file())
                    found.append(Summary(entry.name, ingredients, size, entry.stat().st_mtime))
        return sorted(found, key=lambda summary: -summary.last_used)

    def explain(self, ingredients: Ingredients) -> str:
        """How these ingredients differ from the nearest entry's."""
        others = [other.ingredients for other in self.entries() if other.ingredients]
        if not others:
            return f"{self.root} holds no entries"
        phrases = min((differences(ingredients, other) for other in others), key=len)
        if len(phrases) > _MAX_DIFFERENCES_SHOWN:
            num_others = len(phrases) - _MAX_DIFFERENCES_SHOWN
            phrases[_MAX_DIFFERENCES_SHOWN:] = [f"and {num_others} more"]
        return f"against the nearest entry, {'; '.join(phrases)}"

    def remove(self, key: str) -> bool:
        """Remove an entry, unless it is being built. Processes that have loaded it are unharmed."""
        return self._if_idle(key, lambda: self._discard(key))

    def remove_partial(self) -> int:
        """Remove what killed processes left behind. Returns for how many keys."""
        keys = {path.name.partition(".")[0] for path in self._folder.glob("*.partial-*")}
        return sum(self._if_idle(key, lambda: None) for key in keys)

    def _read_manifest(self, key: str) -> _Manifest:
        data = _read(self._folder / key, _MANIFEST)
        with contextlib.suppress(ValueError):
            match saved := parse_json(data):
                case {"ingredients": named, "files": files} if _is_text(named) and _is_text(files):
                    manifest = _Manifest(named, files)
                    is_whole = saved == manifest.to_dict() and key_of(named) == key
                    if is_whole and all(map(_is_within_entry, files)):
                        return manifest
        raise DamagedError(f"{_MANIFEST} is not this entry's")

    def _load(self, key: str, load: Callable[[Files], _T]) -> _T:
        files = self.read(key)
        try:
            loaded = load(files)
        except Exception as error:
            raise DamagedError(f"it does not load: {error!r}") from error
        with contextlib.suppress(OSError):  # a read-only cache keeps no record of use
            os.utime(self._folder / key)
        return loaded

    def _lock(self, key: str, timeout: float) -> contextlib.AbstractContextManager[LockState]:
        return locking(self._folder / f"{key}.lock", timeout)

    @contextlib.contextmanager
    def _locked(self, key: str) -> Iterator[bool]:
        """Hold an entry's lock if we can: it only saves work. Yields whether we can write."""
        with contextlib.ExitStack() as stack:
            state = None
            try:
                for folder in (self.root, self._folder):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                state = stack.enter_context(self._lock(key, LOCK_TIMEOUT_SECONDS))
            except OSError as error:
                logger.warning("the compile cache cannot be written, so nothing is kept: %s", error)
            if state is LockState.HELD:
                self._sweep(key)
            elif state:
                logger.warning("compile cache entry %s may be built twice: %s", key, state.value)
            yield state is not None

    def _if_idle(self, key: str, action: Callable[[], None]) -> bool:
        with self._lock(key, timeout=0) as state:
            if state is LockState.BUSY:
                return False
            action()
            self._sweep(key)
        return True

    def _write(self, key: str, ingredients: Ingredients, files: Files) -> None:
        checksums = {name: _checksum(data) for name, data in files.items()}
        manifest = json.dumps(_Manifest(ingredients, checksums).to_dict(), indent=1)
        try:
            with self._partial(key) as partial:
                _write_synced(partial, {**files, _MANIFEST: manifest.encode()})
                self._discard(key)
                partial.rename(self._folder / key)
            _sync(self._folder)
        except OSError as error:
            logger.warning("the compile cache cannot be written, so nothing is kept: %s", error)

    @contextlib.contextmanager
    def _partial(self, key: str) -> Iterator[Path]:
        """A folder of our own, which is deleted after the block unless it has been renamed."""
        partial = Path(tempfile.mkdtemp(prefix=f"{key}.partial-", dir=self._folder))
        try:
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _discard(self, key: str) -> None:
        """Take an entry away in one step, and then delete it."""
        if (self._folder / key).exists():
            with self._partial(key) as partial:
                (self._folder / key).rename(partial / key)

    def _sweep(self, key: str) -> None:
        """Delete what killed processes left of an entry."""
        for partial in self._folder.glob(f"{key}.partial-*"):
            shutil.rmtree(partial, ignore_errors=True)


def _refuse_if_open_to_others(path: Path) -> None:
    status = path.stat()
    if status.st_mode & stat.S_IWOTH:
        fault = f"any user can write to {path}: run `chmod o-w` on it"
    elif status.st_uid not in (0, os.geteuid()):
        fault = f"{path} belongs to another user: make it yours or root's"
    else:
        return
    raise ConfigError(f"the compile cache is executable code, and {fault}, or set cache_dir")


def _is_text(value: object) -> TypeGuard[dict[str, str]]:
    """Whether parsed JSON is an object that holds only strings."""
    return isinstance(value, dict) and all(isinstance(each, str) for each in value.values())


def _is_within_entry(name: str) -> bool:
    return name.isprintable() and not {"", ".."} & {*name.split("/")}


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _read(entry: Path, name: str) -> bytes:
    try:
        _refuse_if_open_to_others(entry / name)
        return (entry / name).read_bytes()
    except OSError as error:
        raise DamagedError(f"{name} cannot be read: {error.strerror}") from error


def _write_synced(folder: Path, files: Files) -> None:
    for name, data in files.items():
        path = folder / name
        for parent in reversed(Path(name).parents):
            (folder / parent).mkdir(mode=0o700, exist_ok=True)
        path.touch(mode=0o600)
        path.write_bytes(data)
    with ThreadPoolExecutor(16) as threads:  # so that the file system can commit many at once
        list(threads.map(_sync, (*folder.rglob("*"), folder)))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
