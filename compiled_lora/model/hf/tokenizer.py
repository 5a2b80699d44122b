"""Loads tokenizers, the model's and those that adapters bring, all by one call to transformers."""

import fnmatch
import functools
import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final, ParamSpec, TypeAlias, TypeVar

import transformers
from transformers.utils.hub import cached_file

from ...api.config import EngineConfig
from ...errors import ConfigError
from .config import PreTrainedConfig

Tokenizer: TypeAlias = transformers.TokenizersBackend
"""A tokenizer that the `tokenizers` library backs, as streaming and grammars need."""
_Settings: TypeAlias = dict[str, Any]
_P = ParamSpec("_P")
_T = TypeVar("_T")

_SETTINGS = "tokenizer_config.json"
_ADDED = "added_tokens_decoder"
_PROCESSORS_TEMPLATE = "chat_template.json"
_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt", "tekken.json")
TOKENIZER_FILES: Final = (
    *_VOCABULARIES,
    "merges.txt",
    _SETTINGS,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    _PROCESSORS_TEMPLATE,
)
"""Glob patterns for all that a folder may say about its tokenizer."""


def without_panics(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make a panic of `tokenizers` an ordinary error, which `except Exception` would not catch."""

    @functools.wraps(function)
    def call(*arguments: _P.args, **options: _P.kwargs) -> _T:
        try:
            return function(*arguments, **options)
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # which cannot be imported
                raise
            raise RuntimeError(f"the tokenizer panicked: {error}") from error

    return call


class TokenizerLoader:
    """Has the model's tokenizer, and makes those of its adapters."""

    def __init__(self, config: EngineConfig, hf_config: PreTrainedConfig) -> None:
        self._hf_config = hf_config
        self._trust_remote_code = config.trust_remote_code
        name = config.tokenizer or config.model
        try:
            if config.tokenizer:  # which may belong to another model
                self.base = self._load(name, revision=None, hf_config=None)
            else:
                self.base = self._load(name, config.revision, hf_config)
        except Exception as error:  # damaged files make transformers raise anything
            what = f"the tokenizer of {name!r} (skip_tokenizer_init=True does without one)"
            raise ConfigError(f"cannot load {what}: {error}", "tokenizer") from error
        _stop_appending(self.base, {self.base.eos_token_id})

    @without_panics
    def load_for_adapter(self, files: Mapping[str, bytes]) -> Tokenizer:
        """The tokenizer that these files of an adapter make. What they leave out is the model's."""
        with tempfile.TemporaryDirectory() as folder:
            self._write_overlaid(Path(folder), files)
            tokenizer = self._load(folder, revision=None, hf_config=self._hf_config)
        tokenizer.chat_template = tokenizer.chat_template or self.base.chat_template
        _stop_appending(tokenizer, {tokenizer.eos_token_id, self.base.eos_token_id})
        return tokenizer

    def _load(
        self, name: str, revision: str | None, hf_config: PreTrainedConfig | None
    ) -> Tokenizer:
        # The model's config has a say in the tokenizer's class, and the class in the token ids.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, config=hf_config, trust_remote_code=self._trust_remote_code
        )
        if not isinstance(tokenizer, Tokenizer):
            raise ConfigError("it is not backed by the `tokenizers` library")
        # Given no files, transformers builds some tokenizers with special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ConfigError("it has no vocabulary")
        tokenizer.chat_template = _cleaned(
            tokenizer.chat_template or _processors_template(name, revision)
        )
        return tokenizer

    def _write_overlaid(self, folder: Path, files: Mapping[str, bytes]) -> None:
        """Write an adapter's files, with the model's vocabulary and settings if it lacks them."""
        has_vocabulary = any(fnmatch.filter(files, pattern) for pattern in _VOCABULARIES)
        settings = json.loads(files.get(_SETTINGS, b"{}"))
        if not (has_vocabulary and settings):
            self.base.save_pretrained(folder, save_jinja_files=False)
            settings = self._completed(settings, json.loads((folder / _SETTINGS).read_bytes()))
            for path in folder.iterdir() if has_vocabulary else ():
                path.unlink()
        settings.pop("auto_map", None)  # an adapter's code is never run
        for name, data in {**files, _SETTINGS: json.dumps(settings).encode()}.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)

    def _completed(self, own: _Settings, the_models: _Settings) -> _Settings:
        """An adapter's settings, and the model's where they would hide none of its other files."""
        settings = {k: v for k, v in the_models.items() if k not in (_ADDED, "chat_template")}
        # transformers saves this only in tokenizer.json, which the adapter's vocabulary may not be.
        settings["add_bos_token"] = self.base.encode("") == [self.base.bos_token_id]
        if _ADDED in own:
            added = {str(i): t.__getstate__() for i, t in self.base.added_tokens_decoder.items()}
            own = own | {_ADDED: added | own[_ADDED]}
        return settings | own


def _processors_template(name: str, revision: str | None) -> object:
    """The template in the file that a multimodal model's processor reads, and no tokenizer does."""
    path = cached_file(
        name, _PROCESSORS_TEMPLATE, revision=revision, _raise_exceptions_for_missing_entries=False
    )
    match path and json.loads(Path(path).read_bytes()):
        case None:
            return None
        case {"chat_template": template}:
            return template
    raise ConfigError(f"its {_PROCESSORS_TEMPLATE} has no field chat_template")


def _cleaned(templates: object) -> str | dict[str, str] | None:
    """One template, or several by name, without the BOM that transformers leaves in."""
    match templates:
        case None:
            return None
        case str():
            return templates.removeprefix("\ufeff")
        case list() if all(isinstance(entry, dict) for entry in templates):
            return _cleaned({entry.get("name"): entry.get("template") for entry in templates})
        case dict() if all(isinstance(text, str) for text in (*templates, *templates.values())):
            return {name: text.removeprefix("\ufeff") for name, text in templates.items()}
    raise ConfigError("its chat template is neither text nor a list of named templates")


def _stop_appending(tokenizer: Tokenizer, eos_token_ids: set[int | None]) -> None:
    """Undo a trainer's `add_eos_token`, which would end each prompt before its answer.

    This first use also clears a trainer's padding and truncation, which threads would race to do.
    """
    added = tokenizer.encode("")
    if added and added[-1] in eos_token_ids and tokenizer.encode("a")[-1] == added[-1]:
        tokenizer.add_eos_token = False  # type: ignore[misc]
        tokenizer.add_bos_token = added[:-1] == [tokenizer.bos_token_id]  # type: ignore[misc]
