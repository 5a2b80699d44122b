"""A checkpoint that a library has written, and the model that its values make in transformers."""

import functools
import re
import shutil

import torch
import transformers

from compiled_lora.api.config import EngineConfig
from compiled_lora.model.binding import quantized_weight_of
from compiled_lora.model.hf.config import load_hf_config
from compiled_lora.model.loader import WHOLE_MODEL, load_model
from tests.models import make_requests
from tests.quantization.checkpoints import ORACLE, WRITERS, edit_config, read_tensors, write_tensors

SETTINGS = {
    "at-load-fp8": {"quantization": "fp8"},
    "at-load-nf4-on-a-gpu": {"quantization": "bitsandbytes"},
}
ON_THE_CPU = [name for name in WRITERS if not name.endswith("gpu")]
NOT_SERVED = {"ct-w4a16-fused-linears"}
"""Its family is here for how transformers cuts up its weights. It runs each layer many times."""

_TOWER = re.compile("vision|visual|projector")


class Published:
    def __init__(self, folder, scratch):
        self.folder = folder
        self.settings = SETTINGS.get(folder.name, {})
        self._scratch = scratch

    def copy(self, folder):
        """A copy to damage."""
        return shutil.copytree(self.folder, folder / "copy", copy_function=shutil.copyfile)

    @functools.cached_property
    def dequantized(self):
        """transformers' model, in float32, with the weights as their library reads them."""
        folder = self.copy(self._scratch)
        values = read_tensors(folder, ORACLE)
        modules = tuple(key.removesuffix("weight") for key in values)
        others = {
            key: tensor
            for key, tensor in read_tensors(folder).items()
            if key.endswith("bias") or not (key.startswith(modules) or key.endswith("_scale"))
        }
        write_tensors(folder, others | values)
        edit_config(folder, lambda config: config.pop("quantization_config", None))
        is_multimodal = "text_config" in (folder / "config.json").read_text()
        auto = "AutoModelForMultimodalLM" if is_multimodal else "AutoModelForCausalLM"
        model, report = getattr(transformers, auto).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"]
        assert not report["unexpected_keys"]
        return model

    @functools.cached_property
    def loras(self):
        """One on every linear and, if there are any, the experts; and else DoRA too."""
        names = [name for name, _ in self.dequantized.named_parameters()]
        adapters = {"lora": {"r": 4, "target_modules": "all-linear"}}
        if any(map(_TOWER.search, names)):
            adapters["lora"]["target_modules"] = r".*language_model.*_proj"
        if any(".experts." in name for name in names):
            adapters["lora"]["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
        else:
            adapters["dora"] = adapters["lora"] | {"use_dora": True}
        return make_requests(self.dequantized, self._scratch, adapters)


def load(folder, device="cpu", dtype=torch.float32, sharding=WHOLE_MODEL, **settings):
    config = EngineConfig(model=str(folder), **settings)
    return load_model(config, load_hf_config(config), torch.device(device), dtype, sharding)


def quantized_weights(model):
    weights = {name: quantized_weight_of(p) for name, p in model.named_parameters()}
    return {name: weight for name, weight in weights.items() if weight}


def values_of(model):
    """Every parameter's, whether it is quantised or not."""
    own = {name: weight.dequantize() for name, weight in quantized_weights(model).items()}
    return {name: own.get(name, p.data) for name, p in model.named_parameters()}


def text_values_of(model):
    """Those of transformers' model, under the names that its text model has."""
    return {
        name.replace("language_model.", ""): parameter.data
        for name, parameter in model.named_parameters()
        if not _TOWER.search(name)
    }
