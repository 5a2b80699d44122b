"""Saves a tiny random vision-language model of any architecture, with its own processor."""

import copy
import inspect
import itertools
import re
import sys
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from tools.tiny_configs import tiny_config

_MAX_PARAMETERS = 300_000_000
_NAMED_TOKEN = re.compile(r"tokenizer(?:\.|, \")((?!add|bos|eos|pad|unk)[a-z_]+_token)(?:_id)?\b")
_WRITTEN_TOKEN = re.compile(r"\"(<[^\s\"<>{}]+>|\[[A-Z_]+\])\"")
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
    "idefics3": {
        "config": {"vision_config": {"image_size": 64, "patch_size": 8}},
        "images": {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}},
        "processor": {"image_seq_len": 16},
    },
    "internvl": {"images": {"size": {"height": 448, "width": 448}, "max_patches": 2}},
    "paligemma": {"images": {"image_seq_length": 196}},
    "llava": {
        "config": {"vision_config": {"patch_size": 14}},
        "images": {"size": {"shortest_edge": 84}, "crop_size": {"height": 84, "width": 84}},
    },
    "llava_next": {
        "images": {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
    },
    "llava_onevision": {"processor": {"num_image_tokens": 576}},
    "aya_vision": {"processor": {"img_size": 192}},
    "mllama": {
        "config": {"vision_config": {"intermediate_layers_indices": [0], "vision_output_dim": 128}}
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


def make_vision_model(model_type: str, folder: Path, **text_fields: object) -> tuple[Any, Any]:
    """The model and its processor, which are also saved in `folder`."""
    torch.manual_seed(0)
    small = _SMALL_IMAGES.get(model_type, {})
    config = _config(model_type, small.get("config", {}))
    config.get_text_config().update(text_fields)
    processor = make_processor(config, small.get("images", {}), small.get("processor", {}))
    auto = transformers.AutoModelForMultimodalLM
    with torch.device("meta"):
        if (size := auto.from_config(copy.deepcopy(config)).num_parameters()) > _MAX_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for parameter in model.parameters():  # many start as constants, which hide faults
        parameter.data += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    # As a trainer would have it: loading may choose another backend, or other defaults.
    return model, transformers.AutoProcessor.from_pretrained(folder)


def _config(model_type: str, changes: dict[str, Any]) -> Any:
    config = tiny_config(model_type)
    if model_type == "gemma4":  # whose default has no towers
        config.vision_config = tiny_config("gemma4_vision")
        config.audio_config = tiny_config("gemma4_audio")
    for name, value in changes.items():
        for field, own in value.items() if isinstance(value, dict) else [(name, value)]:
            setattr(getattr(config, name) if isinstance(value, dict) else config, field, own)
    config.get_text_config().max_position_embeddings = 2**15
    return config


def make_processor(config: Any, for_images: dict[str, Any], settings: dict[str, Any]) -> Any:
    """A config's own kind of processor, with a small tokenizer, whose ids the config is given."""
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    vision = getattr(config, "vision_config", None)
    parts = {"tokenizer": _tokenizer(kind)}
    for name, mapping, options in (
        ("image_processor", transformers.IMAGE_PROCESSOR_MAPPING, for_images),
        ("video_processor", transformers.VIDEO_PROCESSOR_MAPPING, {}),
        ("feature_extractor", transformers.FEATURE_EXTRACTOR_MAPPING, {}),
    ):
        if name in kind.get_attributes():
            relatives = (
                each for each, own in transformers.PROCESSOR_MAPPING.items() if own is kind
            )
            known = itertools.chain([type(config), type(vision)], relatives)
            found = mapping[next(each for each in known if each in mapping)]
            parts[name] = (found["torchvision"] if isinstance(found, dict) else found)(**options)
    _agree_on_sizes(vision, parts["image_processor"])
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
    _name_tokens(config, processor)
    return processor


def _agree_on_sizes(vision: Any, images: Any) -> None:
    """The defaults of a tower and of its processor are often for different checkpoints."""
    if isinstance(getattr(images, "patch_size", None), int) and hasattr(vision, "patch_size"):
        images.patch_size = vision.patch_size
    size = getattr(images, "crop_size", None) or getattr(images, "size", None)
    if getattr(size, "height", None) and isinstance(getattr(vision, "image_size", None), int):
        vision.image_size = size.height


def _tokenizer(processor_class: type) -> Any:
    """Single bytes, and the special tokens that this processor's source looks for."""
    source = inspect.getsource(sys.modules[processor_class.__module__])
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
        extra_special_tokens={name: f"<{name}>" for name in _NAMED_TOKEN.findall(source)},
    )
    tokenizer.add_tokens(_WRITTEN_TOKEN.findall(source), special_tokens=True)
    return tokenizer


def _name_tokens(config: Any, processor: Any) -> None:
    """Give the config the processor's ids for images and their marks."""
    for name in [name for name in vars(config) if re.search(r"_token_(id|index)$", name)]:
        token = f"{name.rpartition('_token_')[0]}_token"
        text = getattr(processor, token, None) or getattr(processor.tokenizer, token, None)
        if text and (token_id := processor.tokenizer.convert_tokens_to_ids(text)) is not None:
            setattr(config, name, token_id)
    if token_id := next(iter(getattr(processor, "image_token_ids", ())), None):
        config.image_token_id = token_id
