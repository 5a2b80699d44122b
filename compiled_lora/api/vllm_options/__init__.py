"""What becomes of vLLM's flags, settings and fields that we do not implement.

`rule` states the rule. `settings`, `flags` and `fields` hold the table, which
`python -m tools.vllm_options` compares with vLLM's source.
"""

from .fields import accepts_field, field_refusal

__all__ = ["accepts_field", "field_refusal"]
