"""Loads tokenizers, the model's and those that adapters bring, all by one call to transformers."""

import copy
import functools
import importlib.util
import io
import json
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeAlias, TypeVar

import tokenizers
import transformers
from transformers.utils.hub import cached_file

from ...api.config import EngineConfig
from ...errors import ConfigError
from ...utils.imports import missing_extra
from . import tokenizer_files
from .config import PreTrainedConfig
from .text_growth import check_growth
from .tokenizer_files import DEFAULT_TEMPLATE, PROCESSORS_TEMPLATE, SETTINGS

Tokenizer: TypeAlias = transformers.TokenizersBackend
"""A tokenizer that the `tokenizers` library backs, as streaming and grammars need."""
_Settings: TypeAlias = dict[str, Any]
_P = ParamSpec("_P")
_T = TypeVar("_T")

_ADDED = "added_tokens_decoder"
_PIECES = "sentencepiece"
_OF_A_MODEL_FILE = re.compile("tiktoken|sentencepiece", re.IGNORECASE)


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
        # A tokenizer that is given may belong to another model.
        self._hf_config = None if config.tokenizer else hf_config
        self._trust_remote_code = config.trust_remote_code
        self._download_dir = config.download_dir
        name = config.tokenizer or config.model
        revision = config.tokenizer_revision or (None if config.tokenizer else config.revision)
        try:
            self.base = self._load(name, revision)
        except Exception as error:  # damaged files make transformers raise anything
            what = f"the tokenizer of {name!r} (skip_tokenizer_init=True does without one)"
            raise ConfigError(f"cannot load {what}: {error}", "tokenizer") from error
        _stop_appending(self.base, {self.base.eos_token_id})

    @without_panics
    def load_for_adapter(self, files: Mapping[str, bytes]) -> Tokenizer:
        """The tokenizer that these files of an adapter make. What they leave out is the model's."""
        check_growth(json.loads(files.get(tokenizer_files.BACKEND, b"{}")))
        with tempfile.TemporaryDirectory() as folder:
            self._write_overlaid(Path(folder), files)
            tokenizer = self._load(folder, revision=None)
        tokenizer.chat_template = tokenizer.chat_template or self.base.chat_template
        _stop_appending(tokenizer, {tokenizer.eos_token_id, self.base.eos_token_id})
        return tokenizer

    def _load(self, name: str, revision: str | None) -> Tokenizer:
        # The model's config has a say in the tokenizer's class, and the class in the token ids.
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name,
                revision=revision,
                cache_dir=self._download_dir,
                config=self._hf_config,
                trust_remote_code=self._trust_remote_code,
            )
        except Exception as error:
            # Without SentencePiece, transformers takes a tokenizer.model for one of tiktoken's.
            if _OF_A_MODEL_FILE.search(str(error)) and not importlib.util.find_spec(_PIECES):
                raise ConfigError(missing_extra(_PIECES, _PIECES)) from error
            raise
        if not isinstance(tokenizer, Tokenizer):
            raise ConfigError("it is not backed by the `tokenizers` library")
        # Given no files, transformers builds some tokenizers with special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ConfigError("it has no vocabulary")
        tokenizer.chat_template = _cleaned(
            tokenizer.chat_template or _processors_template(name, revision, self._download_dir)
        )
        return tokenizer

    def _write_overlaid(self, folder: Path, files: Mapping[str, bytes]) -> None:
        """Write an adapter's files, with the model's vocabulary and settings if it lacks them."""
        has_vocabulary = files != tokenizer_files.matching(
            files, tokenizer_files.BESIDE_THE_VOCABULARY
        )
        settings = json.loads(files.get(SETTINGS, b"{}"))
        if not (has_vocabulary and settings):
            self.base.save_pretrained(folder, save_jinja_files=False)
            settings = self._completed(settings, json.loads((folder / SETTINGS).read_bytes()))
            for path in folder.iterdir() if has_vocabulary else ():
                path.unlink()
        settings.pop("auto_map", None)  # an adapter's code is never run
        for name, data in {**files, SETTINGS: json.dumps(settings).encode()}.items():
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


def with_templates(tokenizer: Tokenizer, files: Mapping[str, bytes]) -> Tokenizer:
    """A tokenizer with the templates in these Jinja files, which shares the given vocabulary."""
    named = {}
    for path, data in files.items():
        name = "default" if path == DEFAULT_TEMPLATE else Path(path).stem
        named[name] = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    templates = named["default"] if named.keys() == {"default"} else named
    if templates == tokenizer.chat_template:
        return tokenizer
    own = copy.copy(tokenizer)
    own.chat_template = templates
    return own


def _processors_template(name: str, revision: str | None, cache_dir: str | None) -> object:
    """The template in the file that a multimodal model's processor reads, and no tokenizer does."""
    path = cached_file(
        name,
        PROCESSORS_TEMPLATE,
        revision=revision,
        cache_dir=cache_dir,
        _raise_exceptions_for_missing_entries=False,
    )
    match path and json.loads(Path(path).read_bytes()):
        case None:
            return None
        case {"chat_template": template}:
            return template
    raise ConfigError(f"its {PROCESSORS_TEMPLATE} has no field chat_template")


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
    encoded = tokenizer("a", return_special_tokens_mask=True)
    is_added = encoded["special_tokens_mask"]
    if 0 in is_added and is_added[-1] and encoded["input_ids"][-1] in eos_token_ids:
        ids = encoded["input_ids"][: is_added.index(0)]
        prefix = {"id": "prefix", "ids": ids, "tokens": tokenizer.convert_ids_to_tokens(ids)}
        tokenizer.add_eos_token = False  # type: ignore[misc]
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="prefix $A", special_tokens=[prefix]
        )
