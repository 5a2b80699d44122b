"""Tiny quantised checkpoints, each written by its format's own library or the nearest one.

    python -m tests.quantization.checkpoints FOLDER [NAME ...]

Some of those libraries patch transformers as they are imported, so the tests run this module in
a process of its own, or read a folder that it has written. See `conftest.py`.
"""

import copy
import json
import re
import sys
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from tests.models import TINY, load_base, make_model, make_whole_model

WEIGHTS = "model.safetensors"
ORACLE = "dequantized.safetensors"
"""The quantised weights as their library reads them, in float32, under their plain keys."""

_SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 128}
# Each token takes every expert. Otherwise rounding changes its choice, which swamps other errors.
_MIXTURE = _SMALL | {"num_experts_per_tok": 4}
_SIZES = {
    "llama": _SMALL,
    "deep": _SMALL | {"num_hidden_layers": 2},
    # Wide enough for several groups or blocks of the usual 128.
    "wide": _SMALL | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32},
    # Rows that end inside a block.
    "ragged": _SMALL | {"intermediate_size": 208},
    "tied": _SMALL | {"tie_word_embeddings": True},
    "gpt2": _SMALL,
    "hrm_text": _SMALL | {"num_key_value_heads": 4, "H_cycles": 1, "L_cycles": 1},
    "mixtral": _MIXTURE | {"intermediate_size": 64, "num_local_experts": 4},
    "qwen3_moe": _MIXTURE | {"moe_intermediate_size": 64, "num_experts": 4},
    "gpt_oss": _MIXTURE | {"intermediate_size": 64, "num_local_experts": 4, "num_hidden_layers": 2},
}
_LLAMAS = ("deep", "wide", "ragged", "tied")
_PROJECTION = re.compile(r"(?!.*vision).*(_proj|\.w[123])\.weight")


def dense(folder, kind, dtype=torch.bfloat16, **save_options):
    """Save a model that is not quantised yet, and return it."""
    if kind == "llava":
        model = make_whole_model(folder, kind, **_SMALL)
    elif kind == "qwen3_vl_moe":
        model = _qwen3_vl_moe()
    else:
        model = load_base(make_model(folder, "llama" if kind in _LLAMAS else kind, **_SIZES[kind]))
    model.to(dtype).save_pretrained(folder, **save_options)
    return model


def _qwen3_vl_moe():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = TINY | _SIZES["qwen3_moe"] | {"moe_intermediate_size": 96}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 64, "num_position_embeddings": 4}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"deepstack_visual_indexes": []},
    )
    return transformers.AutoModelForMultimodalLM.from_config(config)


def read_tensors(folder, name=WEIGHTS):
    return {key: tensor.clone() for key, tensor in load_file(folder / name).items()}


def write_tensors(folder, tensors, name=WEIGHTS):
    own = {key: tensor.detach().contiguous().clone() for key, tensor in tensors.items()}
    save_file(own, folder / name, metadata={"format": "pt"})


def edit_config(folder, change):
    """`change` edits the fields in place."""
    path = folder / "config.json"
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields, indent=1))


def _linear(weight):
    linear = nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    linear.weight.data = weight
    return linear


def _replace_weights(folder, quantize, config, pattern=_PROJECTION):
    """`quantize` takes a key and a weight, and gives the new tensors and the weight's values."""
    tensors, oracle = read_tensors(folder), {}
    for key in sorted(filter(pattern.fullmatch, tensors)):
        parts, oracle[key] = quantize(key, tensors.pop(key))
        tensors |= parts
    write_tensors(folder, tensors)
    fields = json.loads(json.dumps(config.to_dict()))
    edit_config(folder, lambda config: config.update(quantization_config=fields))
    return oracle


# compressed-tensors


def compressed_tensors(folder, kind, groups, ignore=("re:.*lm_head",), kv_cache=None, dtype=None):
    """Each group is a preset's name, its targets, and changes to its weights' arguments."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct

    model = dense(folder, kind, dtype or torch.bfloat16)
    tensors = read_tensors(folder)
    if kind not in ("llama", *_LLAMAS):
        model = _as_linears(tensors)
    schemes = {}
    for index, (preset, targets, changes) in enumerate(groups):
        fields = ct.preset_name_to_scheme(preset, targets).model_dump()
        fields["weights"] |= changes
        schemes[f"group_{index}"] = ct.QuantizationScheme(**fields)
    config = ct.QuantizationConfig(config_groups=schemes, ignore=ignore, kv_cache_scheme=kv_cache)
    ct.apply_quantization_config(model, config, show_progress=False)
    modules = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
    for name, parameter in model.named_parameters():
        if name.endswith(("input_scale", "input_global_scale", "k_scale", "v_scale")):
            parameter.data.uniform_(0.02, 0.05)
    for module in modules.values():
        _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    oracle = {f"{name}.weight": _decompress(module) for name, module in modules.items()}
    kept = {key: tensor for key, tensor in tensors.items() if key not in oracle}
    added = {key: tensor for key, tensor in model.state_dict().items() if key not in tensors}
    codes = {key: tensor for key, tensor in model.state_dict().items() if key in oracle}
    if kind == "tied":
        del added["lm_head.weight"]
    write_tensors(folder, kept | added | codes)
    compressor.update_config(folder)
    return oracle


def _as_linears(tensors):
    """A checkpoint's linears under its own names, and so a Linear for each expert."""
    root = nn.Module()
    for key in (k for k in tensors if _PROJECTION.fullmatch(k) or "lm_head" in k):
        *path, own, _ = key.split(".")
        parent = root
        for name in path:
            if not hasattr(parent, name):
                parent.add_module(name, nn.Module())
            parent = getattr(parent, name)
        parent.add_module(own, _linear(tensors[key].clone()))
    return root


def _calibrate(module):
    """Scales by each group's extremes, as llm-compressor's default observer takes them."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight = module.quantization_scheme.weights, module.weight.data
    rows, columns = weight.shape
    height, width = args.block_structure or (
        rows if args.strategy == "tensor" else 1,
        args.group_size or columns,
    )
    padded = nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, overall)
    module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
    module.weight_zero_point.data = zero.view_as(module.weight_zero_point)


def _decompress(module):
    """In float32. Left to itself, the library would round the values to 16 bits."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    scheme, saved = module.quantization_scheme, dict(module.state_dict())
    if saved["weight_scale"].dtype == torch.uint8:
        saved["weight_scale"] = decompress_mx_scale(saved["weight_scale"])
    saved["weight_scale"] = saved["weight_scale"].float()
    if (scheme.weights.type, scheme.weights.num_bits) != ("float", 4):
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        return compressor.decompress(saved, scheme)["weight"]
    rows, num_bytes = saved["weight_packed"].shape
    levels = unpack_fp4_from_uint8(saved["weight_packed"], rows, 2 * num_bytes, torch.float32)
    overall = saved.get("weight_global_scale")
    return dequantize(levels, saved["weight_scale"], args=scheme.weights, global_scale=overall)


def _all(preset, **changes):
    return [(preset, ["Linear"], changes)]


def compressed_tensors_in_activation_order(folder):
    """The library no longer writes this, so its inputs are shuffled and packed again."""
    from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32

    oracle = compressed_tensors(folder, "llama", _all("W4A16", group_size=32))
    tensors = read_tensors(folder)
    for key, values in oracle.items():
        order = torch.randperm(values.shape[1])
        codes = unpack_from_int32(tensors[f"{key}_packed"], 4, values.shape)
        tensors[f"{key}_packed"] = pack_to_int32(codes[:, order], 4)
        tensors[f"{key}_g_idx"] = (order // 32).int()
        oracle[key] = values[:, order]
    write_tensors(folder, tensors)

    def name_the_order(config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    edit_config(folder, name_the_order)
    return oracle


# transformers' own FP8


def fine_grained_fp8(folder, kind, block, fused=False, **options):
    from types import SimpleNamespace

    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    dense(folder, kind, save_original_format=not fused)
    config = transformers.FineGrainedFP8Config(weight_block_size=block, **options)
    if kind == "qwen3_vl_moe":  # which is published with its experts' inputs first
        write_tensors(
            folder, {k: t.mT if t.dim() == 3 else t for k, t in read_tensors(folder).items()}
        )
    quantizer = SimpleNamespace(quantization_config=config)

    def quantize(key, weight):
        parts = Fp8Quantize(quantizer).convert({key: [weight]})
        (scales,) = (tensor for name, tensor in parts.items() if name != key)
        pair = {"weight": parts[key], "weight_scale_inv": scales.float()}
        return parts, Fp8Dequantize(quantizer).convert(pair)["weight"]

    return _replace_weights(folder, quantize, config, re.compile(r".*_proj(\.weight)?"))


# bitsandbytes


def bitsandbytes(folder, kind, quant_type, nested, **options):
    import bitsandbytes as bnb

    dense(folder, kind)
    config = _bitsandbytes_config(quant_type, nested, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )
    oracle = {}
    for name, module in model.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            values = dequantize_with_bitsandbytes(module.weight.data, module.weight.quant_state)
            oracle[f"{name}.weight"] = values.T if kind == "gpt2" else values
    model.save_pretrained(folder / "saved")
    for path in (folder / "saved").iterdir():
        path.replace(folder / path.name)
    (folder / "saved").rmdir()
    return oracle


def bitsandbytes_experts(folder):
    """As transformers 4 saved them, when the experts and their router were Linears."""
    import bitsandbytes as bnb

    def quantize(key, weight):
        codes, state = bnb.functional.quantize_4bit(
            weight, compress_statistics=True, quant_type="nf4"
        )
        parts = {f"{key}.{part}": tensor for part, tensor in state.as_dict(packed=True).items()}
        return {key: codes, **parts}, dequantize_with_bitsandbytes(codes, state)

    dense(folder, "mixtral")
    pattern = re.compile(rf"{_PROJECTION.pattern}|.*\.gate\.weight")
    return _replace_weights(folder, quantize, _bitsandbytes_config("nf4", True), pattern)


def _bitsandbytes_config(quant_type, nested, **options):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quant_type,
        bnb_4bit_use_double_quant=nested,
        **options,
    )


def dequantize_with_bitsandbytes(codes, state):
    """In float32, by its kernel in PyTorch. Its native one for the CPU rounds to bfloat16."""
    import bitsandbytes as bnb

    scales = state.absmax
    if state.nested:
        scales = bnb.functional.dequantize_blockwise(scales, state.state2) + state.offset
    arguments = (codes, scales, state.blocksize, state.quant_type, state.shape, torch.float32)
    with torch.compiler.set_stance("force_eager"):
        return _portable(torch.ops.bitsandbytes.dequantize_4bit.default, *arguments)


def _portable(op, *arguments):
    return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *arguments)  # noqa: SLF001


# AWQ and GPTQ, by AutoRound's packers. AutoAWQ and GPTQModel need a GPU, or a build.


def _scales_and_zeros(weight, group_size, symmetric=False):
    groups = weight.float().unflatten(1, (-1, weight.shape[1] if group_size == -1 else group_size))
    low, high = groups.amin(-1), groups.amax(-1)
    scales = ((high - low) / 15).half().float()
    return scales, torch.full_like(scales, 8) if symmetric else (-low / scales).round()


def awq(folder, kind, group_size, **options):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    def quantize(key, weight):
        scales, zeros = (tensor.T.contiguous() for tensor in _scales_and_zeros(weight, group_size))
        packed = WQLinear_GEMM.from_linear(
            _linear(weight), 4, group_size, scales=scales, zeros=zeros, device="cpu"
        )
        values = dequantize_gemm(packed.qweight, packed.qzeros, scales, 4, group_size)
        return packed.state_dict(prefix=key.removesuffix("weight")), values.T

    dense(folder, kind, torch.float16)
    config = transformers.AwqConfig(group_size=group_size, **options)
    return _replace_weights(folder, quantize, config)


def gptq(folder, kind, group_size, sym, desc_act=False, format="gptq"):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    def pack(weight, scales, zeros):
        library = qlinear_torch_zp if format == "gptq" else qlinear_torch
        packed = library.QuantLinear(4, group_size, *weight.shape[::-1], bias=False)
        packed.device = "cpu"
        packed.pack(_linear(weight), scales, zeros, device="cpu")
        return packed

    def quantize(key, weight):
        inputs = weight.shape[1]
        scales, zeros = _scales_and_zeros(weight, group_size, sym)
        packed = pack(weight, scales, zeros)
        parts = packed.state_dict()
        packed.scales = packed.scales.float()
        values = packed(torch.eye(inputs)).T
        # Its packer takes no order, so the inputs are shuffled, and their codes packed again.
        order = torch.randperm(inputs) if desc_act else torch.arange(inputs)
        groups = order // packed.group_size
        codes = values[:, order] / scales[:, groups] + zeros[:, groups]
        parts["qweight"] = pack(codes, torch.ones_like(scales), torch.zeros_like(zeros)).qweight
        parts["g_idx"] = groups.int()
        return {key.removesuffix("weight") + part: t for part, t in parts.items()}, values[:, order]

    dense(folder, kind, torch.float16)
    config = transformers.GPTQConfig(
        4, group_size=group_size, sym=sym, desc_act=desc_act, format=format, act_group_aware=False
    )
    return _replace_weights(folder, quantize, config)


# gpt-oss: transformers needs a GPU to write MXFP4, so ModelOpt packs and transformers reads.


def gpt_oss(folder):
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def quantize(key, weight):
        packed, scales = MXFP4QTensor.quantize(weight.mT.contiguous(), block_size=32)
        blocks = packed._quantized_data.unflatten(-1, (-1, 16))  # noqa: SLF001
        scales = scales.view(blocks.shape[:-1])
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}, values

    dense(folder, "gpt_oss")
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    config = transformers.Mxfp4Config(modules_to_not_convert=[*skipped, "lm_head"])
    oracle = _replace_weights(folder, quantize, config, re.compile(r".*experts\.\w+_proj"))
    edit_config(folder, lambda config: config.pop("dtype"))  # as it is published
    return oracle


# ModelOpt


def modelopt(folder, kind, recipe, kv_cache=False, fp8_attention=False, own_file_only=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    dense(folder, kind)
    model = load_base(folder, torch.bfloat16)
    config = copy.deepcopy(getattr(mtq, recipe))
    if kv_cache:
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    if fp8_attention:
        config["quant_cfg"] += [
            {"quantizer_name": f"*self_attn*{own}_quantizer", "cfg": {"num_bits": (4, 3)}}
            for own in ("weight", "input")
        ]
    mtq.quantize(model, config, lambda model: model(torch.randint(300, (4, 50))))
    export_hf_checkpoint(model, export_dir=folder)
    if own_file_only:
        edit_config(folder, lambda config: config.pop("quantization_config"))
    tensors = read_tensors(folder)
    keys = (key for key, tensor in tensors.items() if tensor.itemsize == 1 and "scale" not in key)
    return {key: _modelopt_values(tensors, key) for key in keys}


def _modelopt_values(tensors, key):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    codes = tensors[key]
    name = f"{key}_scale" if key.endswith(".weight") else f"{key}_weight_scale"
    scale = tensors[name]
    if codes.dtype == torch.uint8:
        shape = torch.Size((len(codes), 2 * codes.shape[1]))
        return NVFP4QTensor(shape, torch.float32, codes).dequantize(
            scale=scale, double_scale=tensors[f"{name}_2"], block_sizes={-1: 16}
        )
    weight = FP8QTensor(codes.shape, torch.float32, codes)
    if scale.dim() == 4:
        return weight.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return weight.dequantize(scale=scale[:, None] if scale.dim() == 1 else scale)


# Checkpoints in floating point, with the values that a setting should give them


def fp8_at_load(folder, kind):
    oracle = compressed_tensors(folder, kind, _all("FP8_DYNAMIC"), dtype=torch.float32)
    dense(folder, kind, torch.float32)
    return oracle


def nf4_on_a_gpu(folder):
    """The library's kernel in PyTorch rounds nested scales as the one for CUDA does."""
    import bitsandbytes as bnb

    dense(folder, "wide")
    oracle = {}
    for key, weight in read_tensors(folder).items():
        if _PROJECTION.fullmatch(key):
            quantize = partial(bnb.functional.quantize_4bit, weight, quant_type="nf4")
            codes, state = quantize(compress_statistics=True)
            arguments = (quantize()[1].absmax - state.offset, state.state2.code, 256)
            op = torch.ops.bitsandbytes.quantize_blockwise.default
            state.absmax, _ = _portable(op, *arguments)
            oracle[key] = dequantize_with_bitsandbytes(codes, state)
    return oracle


_FP8_KV_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}
_MIXED = [
    ("W4A16_ASYM", ["Linear"], {"group_size": 32}),
    ("FP8_DYNAMIC", [r"re:.*self_attn\.[qk]_proj$"], {}),
    ("NVFP4A16", ["model.layers.1.self_attn.q_proj"], {}),
]
_TABLES_TOO = [("W4A16", ["Linear", "Embedding"], {"group_size": 32})]
_UNSLOTH = {"llm_int8_skip_modules": ["lm_head", "multi_modal_projector", "model.layers.1.mlp"]}

_ct = compressed_tensors
WRITERS = {
    "ct-fp8-tensor": partial(_ct, kind="deep", groups=_all("FP8"), kv_cache=_FP8_KV_CACHE),
    "ct-fp8-channel": partial(_ct, kind="llava", groups=_all("FP8_DYNAMIC")),
    "ct-fp8-block": partial(_ct, kind="ragged", groups=_all("FP8_BLOCK")),
    "ct-w4a16": partial(_ct, kind="wide", groups=_all("W4A16")),
    "ct-w4a16-channel": partial(
        _ct, kind="ragged", groups=_all("W4A16_ASYM", strategy="channel", group_size=None)
    ),
    "ct-w4a16-actorder": compressed_tensors_in_activation_order,
    "ct-w4a16-experts": partial(_ct, kind="mixtral", groups=_all("W4A16_ASYM", group_size=32)),
    "ct-w4a16-embedding": partial(_ct, kind="tied", groups=_TABLES_TOO),
    "ct-w4a16-fused-linears": partial(
        _ct, kind="hrm_text", groups=_all("W4A16_ASYM", group_size=32)
    ),
    "ct-nvfp4": partial(_ct, kind="llama", groups=_all("NVFP4"), ignore=()),
    "ct-mxfp4": partial(_ct, kind="llama", groups=_all("MXFP4A16")),
    "ct-mixed": partial(_ct, kind="deep", groups=_MIXED, ignore=["lm_head", r"re:.*\.0\.mlp"]),
    "fp8-block": partial(fine_grained_fp8, kind="llama", block=(32, 32), scale_fmt="ue8m0"),
    "fp8-tensor": partial(fine_grained_fp8, kind="llama", block=None),
    "fp8-fused-experts": partial(fine_grained_fp8, kind="qwen3_moe", block=(32, 64), fused=True),
    "fp8-transposed-experts": partial(
        fine_grained_fp8, kind="qwen3_vl_moe", block=(32, 32), fused=True
    ),
    "bnb-nf4": partial(bitsandbytes, kind="deep", quant_type="nf4", nested=True, **_UNSLOTH),
    "bnb-fp4": partial(
        bitsandbytes,
        kind="ragged",
        quant_type="fp4",
        nested=False,
        bnb_4bit_quant_storage="bfloat16",
    ),
    "bnb-conv1d": partial(bitsandbytes, kind="gpt2", quant_type="nf4", nested=False),
    "bnb-experts": bitsandbytes_experts,
    "awq": partial(awq, kind="llama", group_size=32),
    "awq-experts": partial(awq, kind="mixtral", group_size=64, modules_to_not_convert=["gate"]),
    "gptq": partial(gptq, kind="llama", group_size=32, sym=True),
    "gptq-actorder": partial(gptq, kind="llama", group_size=32, sym=False, desc_act=True),
    "gptq-v2": partial(gptq, kind="llama", group_size=-1, sym=False, format="gptq_v2"),
    "gpt-oss": gpt_oss,
    "modelopt-fp8": partial(
        modelopt, kind="llama", recipe="FP8_DEFAULT_CFG", kv_cache=True, own_file_only=True
    ),
    "modelopt-fp8-fused-experts": partial(modelopt, kind="gpt_oss", recipe="FP8_DEFAULT_CFG"),
    "modelopt-fp8-channel": partial(modelopt, kind="llama", recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-fp8-block": partial(
        modelopt, kind="ragged", recipe="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"
    ),
    "modelopt-nvfp4": partial(modelopt, kind="llama", recipe="NVFP4_DEFAULT_CFG"),
    "modelopt-mixed-experts": partial(
        modelopt, kind="qwen3_moe", recipe="NVFP4_DEFAULT_CFG", fp8_attention=True
    ),
    "at-load-fp8": partial(fp8_at_load, kind="mixtral"),
    "at-load-nf4-on-a-gpu": nf4_on_a_gpu,
}
"""Each writes a checkpoint into a folder, and returns the oracle's values by their keys."""


def write(root, names):
    # ModelOpt imports a decorator that the newest torch has dropped, and runs as well without it.
    vars(torch.jit).setdefault("script", lambda function: function)
    for name in names:
        folder = Path(root, name)
        with torch.no_grad():
            oracle = WRITERS[name](folder)
        write_tensors(folder, oracle, ORACLE)


if __name__ == "__main__":
    write(sys.argv[1], sys.argv[2:] or WRITERS)
