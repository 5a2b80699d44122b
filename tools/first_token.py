"""Times the first token after one new photo, beside transformers with PEFT in the same process.

    python -m tools.first_token qwen3-vl-8b [--lock FILE]

Weights are random, in a real model's shapes. Both sides start from a JPEG's bytes.
"""

import argparse
import fcntl
import gc
import io
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from PIL import Image

from compiled_lora import LLM, LoRARequest, SamplingParams
from compiled_lora.model.hf.processor import sample_image
from tools.tiny_vision import make_processor
from tools.workloads import batch, seconds

_RUNS = 15
_WARM_UP_RUNS = 3
_PHOTO_SIZE = (1024, 768)
_QUESTION = "What is in this picture?"
_ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)
_SETTINGS: dict[str, Any] = {
    "load_format": "dummy",
    "dtype": "bfloat16",
    "max_model_len": 16896,
    "kv_cache_memory_bytes": 2**32,
    "max_loras": 4,
    "max_lora_rank": 16,
}


def _text(hidden: int, inner: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return sizes | {"max_position_embeddings": 32768}


SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-vl-8b": {
        "model_type": "qwen3_vl",
        "text_config": _text(4096, 12288, 36, 32, 8),
        "vision_config": {"out_hidden_size": 4096},
        "images": {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}},
    },
    "qwen2.5-vl-7b": {
        "model_type": "qwen2_5_vl",
        "text_config": _text(3584, 18944, 28, 28, 4)
        | {"rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]}},
        "vision_config": {"hidden_size": 1280},
        "images": {"size": {"shortest_edge": 3136, "longest_edge": 12845056}},
    },
    "gemma3-4b": {
        "model_type": "gemma3",
        "text_config": _text(2560, 10240, 34, 8, 4) | {"sliding_window": 1024},
        "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
        | {"num_attention_heads": 16, "patch_size": 14, "vision_use_head": False},
        "images": {"size": {"height": 896, "width": 896}},
    },
    "smolvlm-256m": {
        "model_type": "idefics3",
        "scale_factor": 4,
        "text_config": _text(576, 1536, 30, 9, 3) | {"model_type": "llama", "vocab_size": 49280},
        "vision_config": {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
        | {"num_attention_heads": 12, "patch_size": 16, "image_size": 512},
        "pad_token_id": 0,
        "images": {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
        "processor": {"image_seq_len": 64},
    },
}


def _build(name: str, folder: Path, device: str) -> tuple[Any, Any]:
    """PEFT's model and the processor. The config, the processor and the adapter are saved."""
    fields = dict(SHAPES[name])
    options = fields.pop("images"), fields.pop("processor", {})
    config = transformers.AutoConfig.for_model(**fields)
    processor = make_processor(config, *options)
    config.save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    processor = transformers.AutoProcessor.from_pretrained(folder / "model")  # as the engine does
    with torch.device(device):
        base = transformers.AutoModelForMultimodalLM.from_config(config, dtype=torch.bfloat16)
        lora = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        # In the model's dtype, which is PEFT's faster way.
        adapted = peft.get_peft_model(base, lora, autocast_adapter_dtype=False).eval()
    adapted.save_pretrained(str(folder / "adapter"), save_embedding_layers=False)
    return adapted, processor


def _photos() -> Iterator[bytes]:
    """JPEGs, no two of them equal, so that no cache has one."""
    image = sample_image(*_PHOTO_SIZE)
    for index in itertools.count():
        image.paste(index % 256, (0, 0, 64, 64 + index // 256))
        image.save(file := io.BytesIO(), "JPEG", quality=90, comment=str(index))
        yield file.getvalue()


def _chat(image: object) -> list[dict[str, object]]:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": _QUESTION}]
    return [{"role": "user", "content": parts}]


def _median_ms(answer: Callable[[bytes], object], photos: Iterator[bytes]) -> float:
    times = []
    for photo in itertools.islice(photos, _WARM_UP_RUNS + _RUNS):
        start = time.perf_counter()
        answer(photo)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[_WARM_UP_RUNS:])


def _image_rows(
    llm: LLM, lora: LoRARequest, adapted: Any, processor: Any
) -> Iterator[tuple[str, float]]:
    def ours(photo: bytes) -> int:
        (output,) = llm.chat(_chat(photo), _ONE_TOKEN, lora_request=lora, use_tqdm=False)
        return len(output.prompt_token_ids)

    def pefts(photo: bytes) -> object:
        inputs = processor.apply_chat_template(
            _chat(Image.open(io.BytesIO(photo))),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(adapted.device, torch.bfloat16)
        return adapted.generate(**inputs, max_new_tokens=1, do_sample=False).tolist()

    photos = _photos()
    yield "prompt tokens", ours(next(photos))
    yield "a new photo, ms", _median_ms(ours, photos)
    yield "transformers + PEFT, ms", _median_ms(pefts, photos)
    yield "the same photo again, ms", _median_ms(ours, itertools.repeat(next(photos)))


def _text_rows(llm: LLM, lora: LoRARequest) -> Iterator[tuple[str, float]]:
    for size in (1, 32):
        short, long = (seconds(llm, batch(size, 256, n, [lora]), repeats=3) for n in (32, 96))
        yield f"text decode b{size}, ms", 1e3 * (long - short) / 64
    times = []
    for _ in range(5):
        llm.reset_prefix_cache()
        times.append(seconds(llm, batch(8, 1024, 1, [lora])))
    yield "text prefill, ms", 1e3 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--language-model-only", action="store_true", help="Time only text.")
    parser.add_argument(
        "--lock", type=Path, help="A file by which runs start together, and time in turn."
    )
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as name,
        (options.lock or Path(name, "lock")).open("w") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_SH)
        folder = Path(name)
        adapted, processor = _build(options.shape, folder, "cuda")
        lora = LoRARequest("adapter", 1, folder / "adapter")
        if is_text := options.language_model_only:
            adapted = None
            gc.collect()
        with LLM(folder / "model", language_model_only=is_text, **_SETTINGS) as llm:
            llm.llm_engine.core.executor.capture_remaining_graphs()
            fcntl.flock(lock, fcntl.LOCK_EX)
            images = () if is_text else _image_rows(llm, lora, adapted, processor)
            for row, value in itertools.chain(images, _text_rows(llm, lora)):
                print(f"{options.shape:14} {row:26} {value:9.2f}", flush=True)


if __name__ == "__main__":
    main()
