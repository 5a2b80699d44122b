"""Adapters from before transformers 5, with a tensor for each expert, against merged weights."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from compiled_lora import AdapterError, LoRARequest
from tests.models import WEIGHTS, Oracle, edit_config, generate, make_adapter, ours

LINEAR = re.compile(r".*(experts\.\d+\.\w+|\.gate|router\.layer|q_proj)\.weight")


def write_by_hand(model, folder, skipped="nothing", **config):
    """Checkpoints keep the old names. Returns the adapter, and the checkpoint with it merged."""
    torch.manual_seed(0)
    merged = shutil.copytree(model, folder / "merged")
    weights, tensors = (
        {k: v.clone() for k, v in load_file(merged / "model.safetensors").items()},
        {},
    )
    for name, weight in weights.items():
        if LINEAR.fullmatch(name) and skipped not in name:
            is_patterned = "rank_pattern" in config and re.search(r"experts\.2\.", name)
            rank, key = 19 if is_patterned else 3, f"base_model.model.{name[:-7]}"
            a, b = torch.randn(rank, weight.shape[1]) * 0.1, torch.randn(len(weight), rank) * 0.1
            tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
            magnitude = weight.norm(dim=1, keepdim=True) * 1.2
            weight += 6 / (rank**0.5 if config.get("use_rslora") else rank) * b @ a
            if config.get("use_dora"):
                weight *= magnitude / weight.norm(dim=1, keepdim=True)
                tensors[f"{key}.lora_magnitude_vector"] = magnitude.flatten()
    save_file(weights, merged / "model.safetensors")
    save_file(tensors, folder / WEIGHTS)
    targets = sorted({key.split(".")[-3] for key in tensors if "lora_A" in key})
    settings = {"peft_type": "LORA", "r": 3, "lora_alpha": 6, "target_modules": targets, **config}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return LoRARequest("old", 90, folder, load_inplace=True), merged


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"use_rslora": True, "rank_pattern": {r"experts\.2\.\w+": 19}}),
        ("qwen3_moe", {"skipped": "experts.3"}),
        ("olmoe", {"skipped": "up_proj", "use_dora": True}),
        ("phimoe", {}),
        ("granitemoe", {}),
    ],
)
def test_matches_merged_weights(tiny, tmp_path, family, options):
    setup = tiny(family)
    lora, merged = write_by_hand(setup.model, tmp_path, **options)
    output, *_ = generate(setup.engine(), [lora, None, setup.loras[0]], [60, 20, 20])
    expected = Oracle(merged).for_output(output, None)
    torch.testing.assert_close(ours(output), expected, atol=2e-3, rtol=0)
    assert (expected - setup.oracle.for_output(output, None)).abs().max() > 0.1


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_matches_pefts_own_conversion(tiny, tmp_path, family):
    lora, _ = write_by_hand(tiny(family).model, tmp_path)
    tiny(family).oracle.assert_matches(*generate(tiny(family).engine(), [lora], [60]))


@pytest.mark.parametrize("parameter", ["gate_up_proj", "down_proj"])
def test_one_fused_parameter_is_told_by_the_config(tiny, tmp_path, parameter):
    setup = tiny("granitemoe")
    settings = {"target_modules": [], "target_parameters": [parameter], "r": 3}
    folder = make_adapter(setup.model, tmp_path, modules_to_save=["router"], **settings)
    lora = LoRARequest("one", 91, folder, load_inplace=True)
    setup.oracle.assert_matches(*generate(setup.engine(), [lora], [40]))
    edit_config(folder, target_parameters=None)
    with pytest.raises(AdapterError, match="target_parameters do not explain"):
        generate(setup.engine(), [lora], [40])
