"""Imported only by the compile workers' server, to do once what each worker would have to."""

from . import internals, pieces, workers  # noqa: F401 (with the passes and the ops)

internals.prepare_inductor()
