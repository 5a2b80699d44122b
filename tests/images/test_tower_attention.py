"""One kernel for all of a tower's windows, against transformers' own call for each."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from compiled_lora.api.config import EngineConfig
from compiled_lora.model import tower_loader
from compiled_lora.model.device import choose_device
from compiled_lora.model.hf import tower_attention
from compiled_lora.model.hf.config import load_hf_config
from compiled_lora.model.loader import load_model
from tests.devices import DEVICES
from tests.images.vision import photo
from tools.tiny_vision import make_vision_model


def varlen_on_the_cpu(q, k, v, bounds, _, longest, __, scale):
    assert longest == bounds.diff().max()
    windows = (
        F.scaled_dot_product_attention(*(t[a:b].transpose(0, 1) for t in (q, k, v)), scale=scale)
        for a, b in itertools.pairwise(bounds)
    )
    return torch.cat(list(windows), dim=1).transpose(0, 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "family", ["qwen2_vl", "qwen2_5_vl", "qwen3_5", "glm4v", "paddleocr_vl", "video_llama_3"]
)
def test_the_features_are_the_same(tmp_path, family, device):
    make_vision_model(family, tmp_path)
    config = EngineConfig(model=str(tmp_path))
    with mock.patch.object(tower_loader, "use_packed_attention"):
        tower = load_model(config, load_hf_config(config), choose_device(device), torch.half).tower
    image = tower.processor.process(photo(1, 250, 170))
    plain = tower.encode(image).float()

    tower_attention.use_packed_attention(tower.model, torch.device("cuda"), torch.half)
    kernel = varlen_on_the_cpu if device == "cpu" else tower_attention.varlen_attn
    with mock.patch.object(tower_attention, "varlen_attn", wraps=kernel) as spy:
        packed = tower.encode(image).float()
    assert spy.called
    assert (packed - plain).norm() <= 2e-3 * plain.norm()
