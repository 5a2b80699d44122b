"""Schemes that we lack, and files that contradict their config."""

import contextlib
import json

import pytest
import torch

from compiled_lora import ConfigError, UnsupportedModelError
from compiled_lora.api.config import QUANTIZATIONS, QUANTIZATIONS_AT_LOAD, EngineConfig
from compiled_lora.model.formats.methods import Method, parse_quantization_config
from compiled_lora.model.hf.config import load_hf_config
from tests.damaged_json import damaged
from tests.quantization.checkpoints import ORACLE, edit_config, read_tensors, write_tensors
from tests.quantization.published import load

UP = "model.layers.0.mlp.up_proj"
ATTENTION = "model.layers.0.self_attn"
WEIGHTS = "config_groups/group_0/weights/"


def with_fields(checkpoint, folder, fields):
    """A copy with other fields in its quantization_config, which are named by their paths."""

    def change(config):
        for path, value in fields.items():
            *parents, name = path.split("/")
            parent = config["quantization_config"]
            for own in parents:
                parent = parent[own]
            parent[name] = value

    edit_config(copy := checkpoint.copy(folder), change)
    return copy


def with_tensors(checkpoint, folder, change):
    """A copy with the tensors that `change` gives in addition. None removes one."""
    tensors = read_tensors(copy := checkpoint.copy(folder))
    write_tensors(copy, {k: t for k, t in (tensors | change(tensors)).items() if t is not None})
    return copy


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("awq", {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("gptq", {"bits": 8}, "bits is 8"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"dynamic": {"+:.*mlp.*": {"bits": 3}}}, r"mlp\.\*\.bits is 3"),
        ("bnb-nf4", {"load_in_8bit": True}, "load_in_8bit is True"),
        ("fp8-block", {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        ("fp8-block", {"expert_dtype": "fp4"}, "expert_dtype is 'fp4'"),
        ("ct-w4a16", {f"{WEIGHTS}num_bits": 8}, "num_bits is 8"),
        ("ct-w4a16", {"config_groups/group_0/input_activations": {"type": "int"}}, "input_activ"),
        ("ct-w4a16", {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("ct-w4a16", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct-fp8-block", {f"{WEIGHTS}strategy": "group"}, "strategy is 'group'"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
    ],
)
def test_another_scheme_is_refused_by_name_from_the_config_alone(
    published, tmp_path, name, fields, message
):
    folder = with_fields(published(name), tmp_path, fields)
    (folder / "model.safetensors").unlink()
    with pytest.raises(UnsupportedModelError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("ct-w4a16", {f"{WEIGHTS}group_size": 64}, r"weight_scale has the shape \[128, 2\], but"),
        ("ct-w4a16", {f"{WEIGHTS}symmetric": False}, r"lacks .*_proj\.weight_zero_point"),
        ("ct-w4a16-channel", {f"{WEIGHTS}symmetric": True}, "weight_zero_point, which its config"),
        ("ct-w4a16-actorder", {f"{WEIGHTS}actorder": None}, "weight_g_idx, which its config"),
        ("ct-w4a16", {"ignore": [UP]}, rf"{UP}\.weight_packed, but its config says"),
        ("ct-mixed", {"ignore": ["lm_head"]}, r"0\.mlp\.gate_proj\.weight is not quantised"),
        ("ct-fp8-block", {f"{WEIGHTS}strategy": "channel"}, "weight_scale has the shape"),
        (
            "ct-nvfp4",
            {f"{WEIGHTS}group_size": 32, f"{WEIGHTS}strategy": "group"},
            "is torch.float8",
        ),
        ("fp8-block", {"weight_block_size": [128, 128]}, "weight_scale_inv has the shape"),
        ("awq", {"quant_method": "gptq", "format": "gptq"}, "scales has the shape"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "qzeros has zeros other than 8"),
        ("gptq", {"dynamic": {"-:.*up_proj": {}}}, rf"{UP}\.g_idx, but its config says"),
        ("bnb-nf4", {"bnb_4bit_quant_type": "fp4"}, "lacks .*bitsandbytes__fp4"),
        ("bnb-nf4", {"bnb_4bit_use_double_quant": False}, "absmax is torch.uint8"),
        ("modelopt-nvfp4", {"quant_algo": "FP8"}, "weight is torch.uint8"),
        ("modelopt-nvfp4", {"ignore": ["model.layers.0.mlp*"]}, "this module is not quantised"),
        ("awq", {"group_size": "128"}, "group_size must be an integer, not '128'"),
        ("ct-w4a16", {"ignore": ["re:("]}, "no regular expression"),
    ],
)
def test_a_config_that_its_files_contradict(published, tmp_path, name, fields, message):
    with pytest.raises(ConfigError, match=message):
        load(with_fields(published(name), tmp_path, fields))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("fp8-block", lambda _: {f"{UP}.weight_scale_inv": None}, ConfigError, f"lacks {UP}"),
        (
            "modelopt-nvfp4",
            lambda _: {f"{UP}.pre_quant_scale": torch.ones(64)},
            ConfigError,
            "pre_quant_scale, which its config does not explain",
        ),
        (
            "awq",
            lambda _: {"model.layers.0.mlp.act_fn.scales": torch.ones(128)},
            UnsupportedModelError,
            r"added model\.layers\.0\.mlp\.act_fn\.scales",
        ),
        (
            "gptq",
            lambda tensors: {f"{UP}.g_idx": tensors[f"{UP}.g_idx"] * 0},
            ConfigError,
            f"{UP}.weight in GPTQ: its g_idx",
        ),
        (
            "bnb-nf4",
            lambda _: {f"{UP}.weight.quant_state.bitsandbytes__nf4": torch.ones(3).byte()},
            ConfigError,
            "bitsandbytes__nf4 cannot be read",
        ),
        (
            "ct-mxfp4",
            lambda tensors: {k: t[:-1] for k, t in tensors.items() if k.startswith(UP)},
            ConfigError,
            f"{UP}.weight has another shape",
        ),
        (
            "awq-experts",
            lambda tensors: {key: None for key in tensors if ".experts.2.w3." in key},
            ConfigError,
            "experts of .* are not all there",
        ),
    ],
)
def test_tensors_that_do_not_fit(published, tmp_path, name, change, error, message):
    with pytest.raises(error, match=message):
        load(with_tensors(published(name), tmp_path, change))


@pytest.mark.parametrize("name", ["awq", "gpt-oss"])
def test_a_merged_model_that_has_kept_its_old_config(published, tmp_path, name):
    checkpoint = published(name)
    values = read_tensors(checkpoint.folder, ORACLE)
    parts = ("qweight", "qzeros", "scales", "blocks")

    def merge(tensors):
        return {key: None for key in tensors if key.endswith(parts)} | values

    with pytest.raises(ConfigError, match="is not quantised, but its config says that it is"):
        load(with_tensors(checkpoint, tmp_path, merge))


@pytest.mark.parametrize(
    "name", ["ct-fp8-block", "ct-w4a16", "fp8-fused-experts", "bnb-fp4", "awq-experts", "gpt-oss"]
)
def test_quantised_tensors_with_no_config_are_not_cast_to_floats(published, tmp_path, name):
    folder = published(name).copy(tmp_path)
    edit_config(folder, lambda config: config.pop("quantization_config"))
    with pytest.raises(
        ConfigError, match="is quantised, but its config has no quantization_config"
    ):
        load(folder)


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        ({"k_scale": torch.ones(2, 1, 1)}, UnsupportedModelError, "k_scale is not such a scale"),
        ({"k_proj.k_bias": torch.ones(())}, UnsupportedModelError, "k_bias is not such a scale"),
        ({"v_scale": torch.zeros(1)}, ConfigError, "v_scale is 0.0"),
        ({"v_scale": None}, ConfigError, "not for both"),
    ],
)
def test_kv_scales_are_refused_only_if_they_are_needed(
    published, tmp_path, tensors, error, message
):
    changed = {f"{ATTENTION}.{key}": tensor for key, tensor in tensors.items()}
    folder = with_tensors(published("ct-fp8-tensor"), tmp_path, lambda _: changed)
    assert not load(folder).kv_scales
    with pytest.raises(error, match=message):
        load(folder, kv_cache_dtype="fp8")


def test_scales_for_another_kind_of_kv_cache(published, tmp_path):
    folder = with_fields(published("ct-fp8-tensor"), tmp_path, {"kv_cache_scheme/type": "int"})
    with pytest.raises(UnsupportedModelError, match="kv_cache_scheme is 'int' of 8 bits"):
        load(folder, kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    ("name", "agrees", "contradicts"),
    [
        ("awq", "awq_marlin", "gptq"),
        ("gptq", "gptq", "fp8"),
        ("ct-w4a16", "compressed-tensors", "fp8"),
        ("ct-fp8-block", "fp8", "bitsandbytes"),
        ("modelopt-fp8", "modelopt", "mxfp4"),
        ("at-load-fp8", "bitsandbytes", "awq"),
    ],
)
def test_the_setting_must_agree_with_the_checkpoint(published, name, agrees, contradicts):
    model = str(published(name).folder)
    load_hf_config(EngineConfig(model=model, quantization=agrees))
    with pytest.raises(ConfigError, match=f"quantization is '{contradicts}', but") as raised:
        load_hf_config(EngineConfig(model=model, quantization=contradicts))
    assert raised.value.param == "quantization"


def test_the_setting_takes_the_names_of_all_methods():
    kinds = [
        kind for parent in Method.__subclasses__() for kind in (parent, *parent.__subclasses__())
    ]
    names = {name for kind in kinds for name in getattr(kind, "names", ())}
    assert names | {*QUANTIZATIONS_AT_LOAD} == {*QUANTIZATIONS}


@pytest.mark.parametrize("setting", ["quantization", "kv_cache_dtype"])
def test_an_unknown_value_of_a_setting(setting):
    with pytest.raises(ConfigError, match=f"{setting} must be one of .*fp8.*, not 'fp8_e5m2'"):
        EngineConfig(model="m", **{setting: "fp8_e5m2"})


def test_a_field_of_the_model_with_another_type_is_named(published, tmp_path):
    folder = published("awq").copy(tmp_path)
    edit_config(folder, lambda config: config.update(vocab_size="320"))
    with pytest.raises(ConfigError, match="vocab_size"):
        load(folder)


def test_a_damaged_file_of_modelopts_is_named(published, tmp_path):
    folder = published("modelopt-fp8").copy(tmp_path)
    (folder / "hf_quant_config.json").write_text("{")
    with pytest.raises(ConfigError, match=r"hf_quant_config\.json cannot be read"):
        load(folder)


@pytest.mark.parametrize(
    "name", ["ct-mixed", "ct-fp8-block", "gptq", "awq-experts", "bnb-nf4", "modelopt-mixed-experts"]
)
def test_a_damaged_config_gives_only_our_own_errors(published, name):
    config = json.loads((published(name).folder / "config.json").read_text())
    num_refused = 0
    for text in damaged(config["quantization_config"]):
        values = None
        with contextlib.suppress(ValueError, RecursionError):
            values = json.loads(text)
        try:
            parse_quantization_config(values, torch.bfloat16)
        except (ConfigError, UnsupportedModelError):
            num_refused += 1
    assert num_refused
