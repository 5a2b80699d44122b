"""Rounds a linear's input to FP8 in the kernel that computes it.

    quantize_rows(add_rms_norm(x))      ->  add_rms_norm(x, quantizes=True)
    quantize_rows(quantized_swiglu(x))  ->  quantized_swiglu(x, quantizes=True)

Those kernels hold a whole row, so its scale costs no launch and no second read.
"""

import operator

from torch import fx

from .nodes import RESHAPES, as_node, as_nodes, calls, erase_unused, skip_back, value
from .outcome import Outcome
from .targets import ADD_RMS_NORM, QUANTIZE_ROWS, QUANTIZED_SWIGLU


def fuse_quantize(graph: fx.Graph) -> Outcome:
    """Take each `quantize_rows` into the norm or the activation before it."""
    outcome = Outcome()
    for quantize in graph.find_nodes(op="call_function", target=QUANTIZE_ROWS):
        x = as_node(quantize.args[0])
        source = as_node(skip_back(x, *RESHAPES))
        is_first_result = source.target is operator.getitem and source.args[1] == 0
        if not (is_first_result and calls(source.args[0], ADD_RMS_NORM, QUANTIZED_SWIGLU)):
            outcome.miss(quantize, None, "no fused norm or activation gives its input")
        elif value(source).shape[-1] != value(x).shape[-1]:
            outcome.miss(quantize, None, "its rows are not those of the op before it")
        else:
            _rewrite(quantize, producer=as_node(source.args[0]))
            outcome.rewrites += 1
    return outcome


def _rewrite(quantize: fx.Node, producer: fx.Node) -> None:
    num_results = len(as_nodes(producer.args[0])) if producer.target is ADD_RMS_NORM else 1
    producer.update_kwarg("quantizes", True)
    producer.meta["val"] = [*producer.meta["val"][:num_results], *quantize.meta["val"]]
    for result in list(quantize.users):
        index = result.args[1]
        assert isinstance(index, int)
        result.args = (producer, num_results + index)
    erase_unused(quantize)
