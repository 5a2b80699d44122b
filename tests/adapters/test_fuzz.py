"""Damaged adapters: each loads and gives numbers, or is refused for a reason that we foresaw.

FUZZ_CASES makes the run longer.
"""

import json
import os
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from compiled_lora import AdapterError, LoRARequest
from tests.models import VOCAB, WEIGHTS, generate, make_adapter, ours, scored

NUM_CASES = int(os.environ.get("FUZZ_CASES", "250"))
TABLES = ["embed_tokens", "lm_head"]
SEEDS = {
    "qwen3": [
        {"target_modules": ["q_proj", *TABLES], "use_dora": True, "vocab": VOCAB + 2},
        {"target_modules": ["up_proj"], "lora_bias": True, "modules_to_save": ["norm", *TABLES]},
        {"target_modules": ["v_proj"], "trainable_token_indices": [3, VOCAB], "vocab": VOCAB + 1},
    ],
    "phimoe": [
        {"target_modules": ["lm_head", "q_proj"], "bias": "all", "vocab": VOCAB - 2},
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ],
}
PARTS = """
    base_layer default modules_to_save original_module token_adapter trainable_tokens_delta weight
    bias lora_A lora_B lora_embedding_A lora_embedding_B lora_magnitude_vector language_model model
    lm_head unembed_tokens embed_tokens norm qkv_proj gate_up_proj k_proj experts w1 w2 router 0 1 9
    99999999999 -1 ² é
"""
VALUES = [
    *(None, True, False, 0, 1, -1, 8, 2.5, 1e-320, 1e308, 10**30, float("nan"), "", "8", "\ud800"),
    *([], [[]], [0], [3, 3], [3, VOCAB], [2**31 - 1], [None], [""], ["norm"], TABLES, ["weight"]),
    *({}, {"": 1}, {"(": 1}, {"q_proj": 2}, {".*": 0}, {"a{9}{9}": 8}, {"(?V1)(?a)(?u)": 8}),
    *({"lm_head": [1, 2]}, {"embed_tokens": []}, {"": [0, 1]}, {"a": {}}, ["down_proj"]),
]
DTYPES = [torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool]


def other_key(rng, key):
    parts = key.split(".")
    at = rng.randrange(len(parts))
    parts[at : at + rng.randint(0, 1)] = rng.sample([*PARTS.split(), ""], rng.randint(0, 2))
    return ".".join(parts)


def other_tensor(rng, tensor):
    shape = list(tensor.shape)
    at = rng.randint(0, len(shape))
    shape[at : at + rng.choice([0, 1, 1, 2])] = rng.sample(
        [0, 1, 8, 64, 319, 322], rng.randint(0, 1)
    )
    return rng.choice([torch.ones(shape), tensor.to(rng.choice(DTYPES)), tensor * 0, tensor / 0])


def damage(rng, config, tensors):
    key = rng.choice(sorted(tensors) or [""])
    tensor = tensors.get(key, torch.ones(1))
    module = key.rpartition(".lora_")[0] or key
    match rng.randrange(7):
        case 0 | 1:
            config[rng.choice(sorted(config))] = rng.choice(VALUES)
        case 2:
            tensors[other_key(rng, key)] = tensor.clone()
        case 3:
            tensors.pop(key, None)
        case 4:
            tensors[key] = other_tensor(rng, tensor)
        case 5:
            moved = other_key(rng, module)
            for old in [each for each in tensors if each.startswith(module)]:
                tensors[moved + old.removeprefix(module)] = tensors.pop(old)
        case 6:
            for old in [each for each in tensors if each.startswith(module)]:
                del tensors[old]


def damage_header(rng, path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    if header and rng.random() < 0.7:
        field = rng.choice(["dtype", "shape", "data_offsets"])
        header[rng.choice(sorted(header))][field] = rng.choice(VALUES)
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    else:
        at = rng.randrange(end)
        path.write_bytes(data[:at] + rng.randbytes(rng.randint(0, 2)) + data[at + 1 :])


@pytest.mark.parametrize("family", SEEDS)
def test_any_adapter_loads_or_is_refused(tiny, tmp_path, monkeypatch, family):
    monkeypatch.setattr("compiled_lora.adapters.peft.files._CLOCK_TICK_SECONDS", 0)
    llm, seeds, refusals = tiny(family).engine(), [], []
    for index, settings in enumerate(SEEDS[family]):
        folder = make_adapter(tiny(family).model, tmp_path / str(index), **settings)
        config = json.loads((folder / "adapter_config.json").read_text())
        seeds.append((config, load_file(folder / WEIGHTS)))
    for case in range(NUM_CASES):
        rng = random.Random(case)
        config, tensors = map(dict, rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            damage(rng, config, tensors)
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
        save_file(tensors, tmp_path / WEIGHTS)
        if rng.random() < 0.1:
            damage_header(rng, tmp_path / WEIGHTS)
        lora = LoRARequest(f"case {case}", 500, tmp_path, load_inplace=True)
        try:
            (output,) = generate(llm, [lora], [3], scored(1))
        except AdapterError as error:
            refusals.append(str(error))
        else:
            assert ours(output).isfinite().all(), lora.lora_name
    llm.llm_engine.remove_lora(500)
    # That is how the loader reports an exception of its own code.
    assert [text for text in refusals if "reading it failed with" in text] == []
    assert 0.1 < len(refusals) / NUM_CASES < 0.9
