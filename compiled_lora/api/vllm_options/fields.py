"""The fields of vLLM's requests and `SamplingParams` that we lack, or that some routes lack."""

from typing import Final

from ...errors import quote
from .rule import Table, accepted, logged, refused

_KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}

# fmt: off
FIELDS: Final[Table] = {
    # About accounts, billing and hosted caches.
    **accepted(
        user=None, metadata=None, store=None, service_tier=None, safety_identifier=None,
        prompt_cache_key=None, prompt_cache_retention=None, prompt_cache_options=None,
        cache_control=None, prompt_cache_breakpoint=None, client_metadata=None, inference_geo=None,
        user_profile_id=None, workspace_id=None,
    ),
    # LiteLLM's own copies of what a message has.
    **accepted(provider_specific_fields=None, thinking_blocks=None),
    # About what is decided here without being told, or never arises.
    **accepted(
        spaces_between_special_tokens=None, parallel_tool_calls=None, max_tool_calls=None,
        eager_input_streaming=None, mm_payload=None, return_mm_kwargs=None, skip_clone=None,
        is_3d_lora_weight=None, lora_int_id=None, uuid=None,
    ),
    **refused(
        "it does not apply here",
        tools=[], tool_choice=("none", "auto"), include_reasoning=True, documents=[],
        chat_template_kwargs={}, add_generation_prompt=True, continue_final_message=False,
        add_special_tokens=False, echo=False, n=1, stream=False, logprobs=False, top_logprobs=0,
        response_format={"type": "text"}, return_token_ids=False, return_token_strs=False,
        return_tokens_as_token_ids=False, priority=0, include=[], annotations=[], citations=[],
        thinking_token_budget=None, images=[], reasoning_details=[], allowed_callers=["direct"],
        stream_options={"include_obfuscation": False},
    ),
    **logged(
        "the engine schedules, caches and streams in one way",
        session_id=None, stream_interval=1, skip_reading_prefix_cache=False, prediction=None,
        flat_logprobs=False, output_text_buffer_length=0,
    ),
    **logged("llguidance enforces every grammar", guided_decoding_backend=("auto", "guidance")),
    **logged("images are read in one way, and audio and video are refused", media_io_kwargs={}),
    **logged("the model's processor sizes every image", detail=("auto", "high", "original")),
    **refused("only the server's --mm-processor-kwargs apply", mm_processor_kwargs={}),
    **logged("it is for beam search", length_penalty=1, early_stopping=False),
    **refused("answers are sampled: use n", use_beam_search=False, best_of=1),
    **refused("use tools and tool_choice", functions=[], function_call=("none", "auto")),
    **refused("the server runs no tools of its own", mcp_servers=[], defer_loading=False),
    **refused(
        "a prompt is text or token ids, and is continued at its end",
        suffix="", prompt_embeds=None, modalities=["text"],
    ),
    **refused(
        "the server keeps and edits no conversation: send all of it",
        previous_response_id=None, previous_input_messages=[], background=False,
        truncation="disabled", context_management=({"edits": []}, _KEEP_ALL_THINKING),
    ),
    **refused("use max_tokens", verbosity="medium"),
    **refused(
        "use logprobs or prompt_logprobs",
        logprob_token_ids=[], prompt_logprob_token_ids=None, prompt_logprob_start=0,
    ),
    **refused("an embedding has the model's hidden size", dimensions=None),
    **refused(
        "an embedding is in little-endian float32",
        embed_dtype="float32", endianness=("native", "little"),
    ),
    **refused("use use_activation", softmax=True, activation=True),
    **refused("each output is whole so far", output_kind=0),
    **refused(
        "an answer does not carry that",
        return_prompt_text=False, return_token_offsets=False, return_weight_versions=False,
        routed_experts_prompt_start=0, enable_response_messages=False, watermarking=False,
        include_obfuscation=False,
    ),
    **refused("engines exchange no caches", kv_transfer_params={}, ec_transfer_params={}),
    **logged("engines exchange no caches", reset_connector=True),
    **refused(
        "vLLM's plugins cannot run here",
        vllm_xargs={}, extra_args={}, logits_processors=[], trace_decode_token_ids=[],
        additional_data=None,
    ),
}
# fmt: on


def accepts_field(name: str, value: object) -> bool:
    """Whether a request's field that we lack may be passed over, with this value."""
    if option := FIELDS.get(name):
        return option.accepts(f"the field {name!r}", value)
    return value is None


def field_refusal(name: str) -> str:
    """The message for a field that `accepts_field` has turned down."""
    reason = f": {FIELDS[name].reason}" if name in FIELDS else ""
    return f"the field {quote(name)} is not supported{reason}"
