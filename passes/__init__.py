"""Inductor passes over the ops. They only make a graph faster: what they miss is still correct."""

if __name__ != "compiled_lora.passes":
    raise ImportError("import compiled_lora.passes")

from .pipeline import GPU_ONLY, PASSES, Pipeline, Report, check_names

__all__ = ["GPU_ONLY", "PASSES", "Pipeline", "Report", "check_names"]
