"""What is made of a prompt's hidden states, in place of an answer."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from ..errors import RequestError, quote
from ..utils.checks import Checker

PoolingType: TypeAlias = Literal["last", "mean"]


@dataclass(frozen=True)
class PoolingParams:
    """Asks for a prompt to be classified by its adapter's head, or for its embedding."""

    task: Literal["classify", "embed"]
    pooling: PoolingType = "last"
    """Which tokens' final hidden states count. A head reads the last."""
    normalize: bool = True
    """Whether an embedding is scaled to length 1."""

    def __post_init__(self) -> None:
        if not isinstance(self.pooling, str) or self.pooling not in get_args(PoolingType):
            message = f"pooling must be 'last' or 'mean', not {quote(self.pooling)}"
            raise RequestError(message, "pooling")
        Checker(RequestError).flag("normalize", self.normalize)
