import functools
from types import SimpleNamespace

import pytest
import transformers

from compiled_lora import LLM, LoRARequest
from tests.images.vision import SETTINGS, VisionOracle
from tests.model.conftest import without_inductor  # noqa: F401 (a fixture)
from tests.models import downloaded, make_adapter
from tools.tiny_vision import make_vision_model

_KINDS = {"gemma4-e2b": {"use_bidirectional_attention": None}}


@pytest.fixture(scope="session")
def vision(tmp_path_factory):
    """vision(family): a model, two adapters on all of its linears, its oracle, and engines."""

    @functools.cache
    def build(family):
        folder = tmp_path_factory.mktemp(family)
        model = folder / "model"
        whole, processor = make_vision_model(
            family.partition("-")[0], model, **_KINDS.get(family, {})
        )
        loras = [
            LoRARequest(
                f"r{r}",
                r,
                make_adapter(whole, folder / f"r{r}", r, r=r, target_modules="all-linear"),
            )
            for r in (4, 19)
        ]

        def engine(**settings):
            return LLM(model, **SETTINGS | settings)

        return SimpleNamespace(
            model=model,
            whole=whole,
            processor=processor,
            loras=loras,
            oracle=VisionOracle(whole, processor),
            engine=engine,
            shared_engine=functools.cache(engine),
        )

    return build


@pytest.fixture(scope="session")
def smol_vlm(tmp_path_factory):
    """The real model's folder, an adapter on every linear, and `oracle(**processor_options)`."""
    folder = downloaded("HuggingFaceTB/SmolVLM-256M-Instruct")
    whole = transformers.AutoModelForMultimodalLM.from_pretrained(folder, dtype="float32")
    adapter = make_adapter(
        whole, tmp_path_factory.mktemp("smol"), strength=0.01, target_modules="all-linear"
    )

    def oracle(**options):
        return VisionOracle(whole, transformers.AutoProcessor.from_pretrained(folder, **options))

    return SimpleNamespace(model=folder, lora=LoRARequest("a", 1, adapter), oracle=oracle)
