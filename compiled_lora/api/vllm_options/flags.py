"""The flags of vLLM's `serve` and `run-batch` that we lack, beyond its engine arguments."""

from typing import Final

from .rule import Table, accepted, logged, refused

# fmt: off
ALIASES: Final = {
    "-tp": "tensor_parallel_size", "-pp": "pipeline_parallel_size", "-ep": "enable_expert_parallel",
    "-dcp": "decode_context_parallel_size", "-pcp": "prefill_context_parallel_size",
    "-dp": "data_parallel_size", "-dpl": "data_parallel_size_local", "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank", "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port", "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb", "-dpe": "data_parallel_external_lb",
    "-dpm": "data_parallel_multi_port_external_lb", "-n": "nnodes", "-r": "node_rank",
    "-q": "quantization", "-sc": "speculative_config", "-dc": "diffusion_config",
    "-cc": "compilation_config", "-ac": "attention_config", "-O": "optimization_level",
    "-asc": "api_server_count", "--device-memory-utilization": "gpu_memory_utilization",
}
"""From a flag's other spelling to its option's name."""

FLAGS: Final[Table] = {
    # Chats.
    **accepted(enable_reasoning=False),
    **logged(
        "a template gets content in the shape that it can show", chat_template_content_format="auto"
    ),
    **refused("a reply is the assistant's", response_role="assistant"),
    **refused(
        "reasoning_effort reaches the template as it came",
        reasoning_effort_map=None, anthropic_disabled_thinking_effort="auto",
    ),
    **refused("mark a tool as strict, or force its call", tool_strict_level="auto"),
    **refused("the server runs no tools of its own", tool_server=None),
    **logged(
        "only the server's own mm_processor_kwargs apply",
        trust_request_mm_kwargs=False, mm_tensor_refs_config=None,
    ),

    # Routes and responses.
    **accepted(
        enable_prompt_tokens_details=False, enable_request_id_headers=False,
        enable_tokenizer_info_endpoint=False,
    ),
    **logged("responses have no fingerprint", fingerprint_mode="full", fingerprint_value=None),
    **logged("a stream has no comment lines", sse_keep_alive_interval=0),
    **logged(
        "the server has no such route",
        enable_server_load_tracking=False, enable_offline_docs=False,
        enable_flash_late_interaction=True, cohere_is_reasoning_model=True, cohere_format="cmd4",
    ),
    **refused("timings are in the log and in /metrics", enable_per_request_metrics=False),
    **refused(
        "one server takes a request from its prompt to its answer, over HTTP",
        enable_scale_out=False, enable_prompt_token_ids=False, grpc=False, grpc_port=None,
        headless=False, headless_client_handshake_address=None,
    ),
    **refused(
        "vLLM's plugins and middleware cannot run here: use a proxy",
        middleware=None, tool_parser_plugin=None,
    ),
    **refused(
        "the limits on a request's size are fixed",
        h11_max_incomplete_event_size=2**22, h11_max_header_count=256, max_tokenize_tokens=None,
    ),

    # Processes and logs.
    **logged(
        "there is one process for HTTP, and one for the engine",
        api_server_count=1, disable_frontend_multiprocessing=False, engine_use_ray=False,
        data_parallel_supervisor_port=9256, dp_supervisor_probe_interval_s=5,
        dp_supervisor_probe_timeout_s=5, dp_supervisor_probe_failure_threshold=3,
        endpoint_plugin_stop_timeout=None,
    ),
    **accepted(max_log_len=None, enable_log_deltas=True, log_error_stack=False),
    **logged("prompts and answers are never logged", enable_log_outputs=False),

    # run-batch.
    **logged(
        "only serve listens, and has metrics",
        enable_metrics=False, host=None, url="0.0.0.0", port=8000,
    ),
    **logged(
        "run-batch paces itself, and writes straight to its output",
        max_inflight=None, output_tmp_dir=None,
    ),
}
# fmt: on
