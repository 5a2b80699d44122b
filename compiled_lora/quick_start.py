"""Keeps Python's own work out of start-up: garbage collection, and imports that we never use."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

# transformers imports these if they are installed, for assisted generation and for vision losses.
_UNUSED = {"sklearn.metrics": "roc_curve", "scipy.optimize": "linear_sum_assignment"}


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Start-up makes a million objects that stay, and each full collection would visit them all."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # This makes them old without a visit, but would undo a freeze of the program's own.
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.enable()


class StandIn(ModuleType):
    """Has a few of a module's attributes. Asking for any other imports the module."""

    def __init__(self, name: str, **attributes: object) -> None:
        super().__init__(name)
        vars(self).update(attributes)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        self._withdraw()
        return getattr(importlib.import_module(self.__name__), attribute)

    @contextlib.contextmanager
    def answering_imports(self) -> Iterator[None]:
        """Unless the module is there already."""
        sys.modules.setdefault(self.__name__, self)
        try:
            yield
        finally:
            self._withdraw()

    def _withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextlib.contextmanager
def importing_the_engine() -> Iterator[None]:
    with collector_paused(), contextlib.ExitStack() as stack:
        for module, function in _UNUSED.items():
            stand_in = StandIn(module, **{function: _on_first_call(module, function)})
            stack.enter_context(stand_in.answering_imports())
        yield


def _on_first_call(module: str, function: str) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        return getattr(importlib.import_module(module), function)(*arguments, **options)

    return call
