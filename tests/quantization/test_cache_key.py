"""Each quantised form has its own entry in the compile cache, known without reading weights."""

import pytest
import torch

from compiled_lora.api.config import EngineConfig
from compiled_lora.engine.executors import cache_ingredients
from compiled_lora.model.hf.config import load_hf_config
from compiled_lora.runner.models import load_models
from tests.quantization.checkpoints import edit_config

OF_ONE_MODEL = [
    *("ct-w4a16-actorder", "ct-nvfp4", "ct-mxfp4", "fp8-block", "fp8-tensor"),
    *("awq", "gptq", "gptq-actorder", "gptq-v2", "modelopt-nvfp4"),
]


def config_for(folder, **settings):
    return EngineConfig(model=str(folder), device="cpu", **settings)


@pytest.mark.parametrize(
    "name",
    [
        *("ct-mixed", "ct-w4a16-embedding", "ct-w4a16-fused-linears", "ct-fp8-channel"),
        *("bnb-experts", "gptq-actorder", "gpt-oss", "at-load-fp8", "at-load-nf4-on-a-gpu"),
    ],
)
def test_the_key_without_weights_is_that_of_the_real_load(published, name):
    checkpoint, cpu = published(name), torch.device("cpu")
    config = config_for(checkpoint.folder, **checkpoint.settings)
    (served,) = load_models(config, load_hf_config(config), cpu)
    assert cache_ingredients(config) == [served.cache_ingredients(cpu)]


def test_no_two_forms_share_a_key(published):
    keys = [cache_ingredients(config_for(published(name).folder))[0] for name in OF_ONE_MODEL]
    assert len({key["weight shapes"] for key in keys}) == 1
    assert len({key["quantisation"] for key in keys}) == len(OF_ONE_MODEL)


def test_how_the_values_were_calibrated_is_not_in_the_key(published, tmp_path):
    checkpoint = published("gptq")
    folder = checkpoint.copy(tmp_path)
    edit_config(folder, lambda config: config["quantization_config"].update(damp_percent=0.5))
    expected = cache_ingredients(config_for(checkpoint.folder))
    assert cache_ingredients(config_for(folder, quantization="gptq_marlin")) == expected
