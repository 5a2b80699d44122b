"""The bodies of vLLM's routes that load and unload adapters."""

from pydantic import Field

from .body import Body


class LoadAdapterRequest(Body):
    """The body of /v1/load_lora_adapter."""

    lora_name: str
    lora_path: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")
    load_inplace: bool = False


class UnloadAdapterRequest(Body):
    """The body of /v1/unload_lora_adapter."""

    lora_name: str
