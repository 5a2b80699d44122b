"""A case's model, the adapters that it may have, and PEFT on both."""

import contextlib
import copy
import re

import peft
import torch
import transformers

from compiled_lora import LoRAMix
from compiled_lora.api.config import EngineConfig
from compiled_lora.cli.peft_comparison import Rounding
from compiled_lora.model.hf.build import load_reference_model
from compiled_lora.model.tower_loader import reference_with_tower
from tests.images.vision import VisionOracle
from tests.models import FAMILIES, make_model
from tests.quantization.checkpoints import edit_config, read_tensors, write_tensors
from tests.speculation.eagle import Head
from tools.tiny_vision import make_vision_model

INVOCATION = [7, 8, 9]
_GROUP_SIZE = 16
# Widths that each of two ranks can divide into groups.
_WIDTHS = {"intermediate_size": 96, "moe_intermediate_size": 32}
_WIDTHS |= {"shared_expert_intermediate_size": 32, "shared_intermediate_size": 32}
_WIDTHS |= {"linear_value_head_dim": 32, "kv_lora_rank": 32, "head_dim": 16}
_WIDTHS |= {"hidden_size_per_layer_input": 16}
_TEXT_LINEAR = re.compile(r"(?!.*(vision|visual|projector)).*(_proj|\.w[123])\.weight")


def make_base(case, folder):
    """Save a case's model in `folder`."""
    if case.kind == "images":
        make_vision_model(case.family, folder)
    else:
        own = {"intermediate_size": None} | FAMILIES[case.family]
        changes = {name: width for name, width in _WIDTHS.items() if name in own}
        if case.family == "deepseek_v3":
            del changes["head_dim"]
        if case.is_rounded and (experts := _num_experts(own)):
            # Otherwise rounding changes a token's experts, which swamps every other error.
            changes |= {"num_experts_per_tok": experts, "topk_group": own.get("n_group")}
        make_model(folder, case.family, **changes)
    if case.weights == "gptq":
        _to_gptq(folder)
    return folder


def _num_experts(fields):
    names = ("num_experts", "num_local_experts", "n_routed_experts")
    return next((fields[name] for name in names if name in fields), 0)


def _to_gptq(folder):
    """Round a checkpoint's text linears to 4 bits. GPTQ's own writer knows too few families."""

    def pack(codes):
        shifts = torch.arange(0, 32, 4)[:, None]
        return (codes.long().unflatten(0, (-1, 8)) << shifts).sum(1).int()

    tensors = read_tensors(folder)
    for key in list(filter(_TEXT_LINEAR.fullmatch, tensors)):
        outputs, inputs = tensors[key].shape
        if inputs % _GROUP_SIZE == 0 and outputs % 8 == 0:
            groups = tensors.pop(key).T.unflatten(0, (-1, _GROUP_SIZE))
            scales = (groups.abs().amax(1) / 7).half()
            codes = (groups / scales[:, None]).round().clamp(-8, 7) + 8
            parts = {"qweight": pack(codes.flatten(0, 1)), "scales": scales}
            parts["qzeros"] = pack(torch.full_like(scales.T, 7)).T  # stored less one
            tensors |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    write_tensors(folder, tensors)
    method = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP_SIZE, "sym": True}
    edit_config(folder, lambda config: config.update(quantization_config=method))


def speculative_config(case, folder, reference, scratch):
    if case.speculation is None:
        return None
    config = {"method": case.speculation, "num_speculative_tokens": 3, "adaptive": False}
    if case.speculation == "ngram":
        return config | {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    if case.speculation == "draft_model":  # it drafts well for the base, and less so for adapters
        return config | {"model": folder}
    text = reference.config.get_text_config()
    layers = [min(layer, text.num_hidden_layers - 1) for layer in range(3)]
    head = Head(reference, torch.arange(250))
    return config | {"model": head.save(scratch / "head", eagle_aux_hidden_state_layer_ids=layers)}


def adapter_kinds(case, reference):
    """By name, the settings of each kind of adapter that PEFT can train on this model."""
    everywhere = {"target_modules": "all-linear"}
    linears = [name for name, each in reference.named_modules() if type(each) is torch.nn.Linear]
    attention = [name for name in linears if _TEXT_LINEAR.fullmatch(f"{name}.weight")]
    attention = {"target_modules": [name for name in attention if "self_attn" in name]}
    vocab_size = reference.config.get_text_config().vocab_size
    kinds = {
        "plain": everywhere | {"r": 4},
        "rslora": attention | {"r": 19, "use_rslora": True, "rank_pattern": {"o_proj": 3}},
        "dora": attention | {"use_dora": True},
        "bias": attention | {"lora_bias": True},
        "tables": {"target_modules": ["embed_tokens", "lm_head"]},
        "saved norms": attention | {"modules_to_save": ["input_layernorm", "operator_norm"]},
        "trainable tokens": attention | {"trainable_token_indices": list(range(3, 60))},
        "activated": attention
        | {"alora_invocation_tokens": INVOCATION, "exclude_modules": ["kv_b_proj"]},
        "added tokens": {"vocab": vocab_size + 5, "target_modules": ["embed_tokens", "lm_head"]},
    }
    if case.family == "gemma4_text-e2b":  # PEFT's rows for new tokens in each layer are random
        del kinds["added tokens"]
    if any(".experts." in name for name, _ in reference.named_parameters()):
        experts = ["experts.gate_up_proj", "experts.down_proj"]
        kinds["experts"] = {"r": 3, "target_modules": [], "target_parameters": experts}
    return kinds


class Reference(VisionOracle):
    """PEFT on a case's dequantised weights: exact, or rounding what `llm` rounds."""

    def __init__(self, case, folder, llm=None):
        config = EngineConfig(model=str(folder), quantization=case.quantization)
        # On the case's device, since a GPU rounds a few scales otherwise as it quantises.
        device = torch.empty(0, device=case.device).device
        model = load_reference_model(config, device, torch.float32).cpu()
        if llm:
            Rounding.of(llm.llm_engine.core.executor.runner.decoder).simulate_fp8(model)
        processor = None
        if case.kind == "images":
            model = reference_with_tower(config, model)
            processor = transformers.AutoProcessor.from_pretrained(folder)
        super().__init__(model, processor)
        self._adapted = {}
        for parameter in self.base.parameters() if llm else ():  # RoPE's buffers stay in float32
            parameter.data = parameter.data.to(getattr(torch, case.dtype))

    @contextlib.contextmanager
    def adapted(self, request):
        if request not in self._adapted:
            self._adapted[request] = self._adapt(request)
        yield self._adapted[request]

    def _adapt(self, request):
        if not isinstance(request, LoRAMix):
            with super().adapted(request) as model:
                return model
        (first, _), (second, _) = request.adapters
        model = peft.PeftModel.from_pretrained(copy.deepcopy(self.base), first.lora_path, "0")
        model.load_adapter(second.lora_path, "1")
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.set_adapter(["0", "1"])
                for name, (_, scale) in zip("01", request.adapters, strict=True):
                    module.set_scale(name, scale)
        return model
