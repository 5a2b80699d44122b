"""Saves a tiny random vision-language model of any architecture, with its own processor."""

import copy
import re
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from tools.tiny_configs import tiny_config

_MAX_PARAMETERS = 300_000_000
_NAMED_TOKENS = """image video audio boi eoi boa eoa start_image end_image context_image
    image_start image_end image_thumbnail img_line_break"""
_OTHER_TOKENS = """[IMG] [IMG_BREAK] [IMG_END] <fake_token_around_image> <global-img>
    <end_of_utterance> <|vision_start|> <|vision_end|> <|begin_of_image|> <|end_of_image|>"""
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ IMAGE if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)

_QWEN = {"size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256}}
_DEEP = {"vision_config": {"depth": 3, "deepstack_visual_indexes": [0, 1]}}
_SMALL_IMAGES: dict[str, dict[str, dict[str, Any]]] = {
    "gemma3": {
        "config": {"mm_tokens_per_image": 36, "vision_config": {"image_size": 96, "patch_size": 8}},
        "images": {"size": {"height": 96, "width": 96}},
        "processor": {"image_seq_length": 36},
    },
    "gemma4": {
        "config": {"text_config": {"use_bidirectional_attention": "vision"}},
        "images": {"max_soft_tokens": 70},
    },
    "llava": {
        "config": {"vision_config": {"image_size": 84}},
        "images": {"size": {"shortest_edge": 84}, "crop_size": {"height": 84, "width": 84}},
    },
    "mistral3": {"images": {"size": {"longest_edge": 224}, "patch_size": 14}},
    "qwen2_5_vl": {
        "config": {"vision_config": {"depth": 2, "fullatt_block_indexes": [1]}},
        "images": _QWEN,
    },
    **{
        name: {"config": config, "images": _QWEN | {"patch_size": 16}}
        for name, config in {"qwen3_vl": _DEEP, "qwen3_vl_moe": _DEEP, "qwen3_5": {}}.items()
    },
}
"""Settings that give an image some tens of tokens. Other families keep their own sizes."""


def make_vision_model(model_type: str, folder: Path) -> tuple[Any, Any]:
    """The model and its processor, which are also saved in `folder`."""
    torch.manual_seed(0)
    small = _SMALL_IMAGES.get(model_type, {})
    config = _config(model_type, small.get("config", {}))
    processor = _processor(config, small.get("images", {}), small.get("processor", {}))
    _name_tokens(config, processor)
    auto = transformers.AutoModelForMultimodalLM
    with torch.device("meta"):
        if (size := auto.from_config(copy.deepcopy(config)).num_parameters()) > _MAX_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for parameter in model.parameters():  # many start as constants, which hide faults
        parameter.data += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def _config(model_type: str, changes: dict[str, Any]) -> Any:
    config = tiny_config(model_type)
    if model_type == "gemma4":  # whose default has no tower
        config.vision_config = tiny_config("gemma4_vision")
    for name, value in changes.items():
        for field, own in value.items() if isinstance(value, dict) else [(name, value)]:
            setattr(getattr(config, name) if isinstance(value, dict) else config, field, own)
    config.get_text_config().max_position_embeddings = 2**15
    return config


def _processor(config: Any, for_images: dict[str, Any], settings: dict[str, Any]) -> Any:
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    vision = getattr(config, "vision_config", None)
    parts = {"tokenizer": _tokenizer()}
    for name, mapping, options in (
        ("image_processor", transformers.IMAGE_PROCESSOR_MAPPING, for_images),
        ("video_processor", transformers.VIDEO_PROCESSOR_MAPPING, {}),
        ("feature_extractor", transformers.FEATURE_EXTRACTOR_MAPPING, {}),
    ):
        if name in kind.get_attributes():
            found = mapping[type(config) if type(config) in mapping else type(vision)]
            parts[name] = (found["torchvision"] if isinstance(found, dict) else found)(**options)
    processor = kind(**parts, **settings)
    shared = {
        "patch_size": getattr(vision, "patch_size", None),
        "spatial_merge_size": getattr(config, "spatial_merge_size", None),
        "vision_feature_select_strategy": getattr(config, "vision_feature_select_strategy", None),
        "num_additional_image_tokens": int(getattr(vision, "model_type", "").startswith("clip")),
    }
    for name in shared.keys() & vars(processor).keys():
        setattr(processor, name, shared[name] or getattr(processor, name))
    processor.chat_template = TEMPLATE.replace("IMAGE", repr(getattr(processor, "image_token", "")))
    return processor


def _tokenizer() -> Any:
    """Single bytes, and the special tokens that processors look for."""
    names = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens={f"{name}_token": f"<{name}>" for name in _NAMED_TOKENS.split()},
    )
    tokenizer.add_tokens(_OTHER_TOKENS.split(), special_tokens=True)
    return tokenizer


def _name_tokens(config: Any, processor: Any) -> None:
    """Give the config the processor's ids for images and their marks."""
    for name in [name for name in vars(config) if re.search(r"_token_(id|index)$", name)]:
        token = f"{name.rpartition('_token_')[0]}_token"
        if text := getattr(processor, token, None) or getattr(processor.tokenizer, token, None):
            setattr(config, name, processor.tokenizer.convert_tokens_to_ids(text))
    if own := getattr(processor, "image_token_ids", None):
        config.image_token_id = own[0]
