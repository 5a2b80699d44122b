"""A model's spec, and the binding of its weights."""

from unittest import mock

import pytest
import torch

from compiled_lora import UnsupportedModelError
from compiled_lora.model.hf import probe
from compiled_lora.model.spec import ModelSpec, Routing, Site, SiteKind
from compiled_lora.runner import startup
from tests.models import generate


def spec_of(llm):
    return llm.llm_engine.core.executor.runner.decoder.spec


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "gpt_oss", "lfm2", "gemma4_text-e2b"])
def test_a_spec_survives_json(tiny, family):
    spec = spec_of(tiny(family).engine())
    assert ModelSpec.from_json(spec.to_json()) == spec


def test_a_spec_says_what_each_weight_is(tiny):
    spec, prefix = spec_of(tiny("qwen3_moe").engine()), "model.layers.0."
    name = f"{prefix}mlp.experts.gate_up_proj"
    assert [site for site in spec.sites if site.name == name] == [
        Site(name, SiteKind.EXPERTS, 24, 64, num_experts=7, first_output=row) for row in (0, 24)
    ]
    norm = Site(
        f"{prefix}self_attn.q_norm.weight", SiteKind.NORM, 16, broadcast_shape=(1, -1, 1, 16)
    )
    assert norm in spec.sites
    assert spec.head == Site("lm_head.weight", SiteKind.LINEAR, 320, 64)
    assert (spec.routings, spec.qkv_widths) == ((Routing(7, 3),), (64, 32, 32))


def test_a_warm_start_reads_its_spec_from_the_cache(llama, eager):
    cold = llama.engine(True)
    with mock.patch.object(startup, "probe_model", side_effect=AssertionError):
        warm = eager(compile=True)
    assert spec_of(warm) == spec_of(cold)
    llama.oracle.assert_matches(*generate(warm, llama.loras, [9]))


@pytest.mark.parametrize("function", ["check_behaviour", "find_sites", "AttentionSpec"])
def test_a_fault_of_ours_is_not_blamed_on_the_model(eager, function):
    with (
        mock.patch.object(probe, function, side_effect=ValueError("ours")),
        pytest.raises(ValueError, match=r"^ours$") as caught,
    ):
        eager()
    assert not isinstance(caught.value, UnsupportedModelError)


def test_a_weight_that_has_lost_its_binding_is_an_error(llama, eager):
    llm = eager()
    model = llm.llm_engine.core.executor.runner.decoder.model
    linear = model.get_submodule("model.layers.1.mlp.up_proj")
    linear.weight = torch.nn.Parameter(linear.weight.data, requires_grad=False)
    with pytest.raises(AttributeError, match="binding"):
        generate(llm, llama.loras, [9])
