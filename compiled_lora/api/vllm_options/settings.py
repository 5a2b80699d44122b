"""vLLM's engine arguments that we lack, as of its release 0.36, with some that it has dropped."""

from typing import Final

from .rule import Option, Table, Verdict, accepted, logged, refused

NESTED: Final = {
    "rope_scaling": ("hf_overrides", "rope_scaling"),
    "rope_theta": ("hf_overrides", "rope_theta"),
    "spec_method": ("speculative_config", "method"),
    "spec_model": ("speculative_config", "model"),
    "spec_tokens": ("speculative_config", "num_speculative_tokens"),
}
"""Settings that stand for a key of one of ours."""

LORA_DEFAULTS: Final = {"max_loras": 1, "max_lora_rank": 16}
"""vLLM's, which programs pass even with `enable_lora=False`."""

_HF_FILES = "a model is read from its files in transformers' format"
_MODELS_TYPE = "adapters and an unquantised KV cache have the model's type, which dtype sets"

# fmt: off
FURTHER_VALUES: Final[Table] = {
    **accepted(max_model_len=(-1, "auto")),
    "load_format": Option(
        ("safetensors", "hf"), Verdict.REFUSED, _HF_FILES,
        hints=("pt", "npcache", "fastsafetensors", "instanttensor", "runai_streamer"),
    ),
    "kv_cache_dtype": Option((), Verdict.REFUSED, _MODELS_TYPE, hints=("float16", "bfloat16")),
}
"""Values of our own settings that stand for the default."""

SETTINGS: Final[Table] = {
    # The model and its files.
    **accepted(allow_deprecated_quantization=False, use_tqdm_on_load=True),
    "tokenizer_mode": Option(("auto", "hf"), Verdict.REFUSED, _HF_FILES, hints=("slow",)),
    "model_impl": Option(
        ("auto", "transformers"), Verdict.REFUSED, "models are transformers' own", hints=("vllm",)
    ),
    **refused(_HF_FILES, config_format=("auto", "hf"), model_weights=None, hf_config_path=None),
    **logged(
        "weights are read in one way",
        safetensors_load_strategy=None, safetensors_prefetch_num_threads=8,
        safetensors_prefetch_block_size=2**24, shuffle_safetensors_files=False,
        model_loader_extra_config=None, ignore_patterns=["original/**/*"],
        pt_load_map_location="cpu", max_parallel_loading_workers=None,
        release_weight_page_cache=False, model_share_config=None,
    ),
    **refused("set HF_TOKEN", hf_token=(None, True)),
    **refused("a model's code comes from its revision", code_revision=None),
    **refused("change the config with hf_overrides", disable_sliding_window=False),
    **refused(
        "quantization and kv_cache_dtype apply to the whole model, with the checkpoint's scales",
        quantization_config=None, quantization_param_path=None, kv_cache_dtype_skip_layers=[],
        calculate_kv_scales=False,
    ),
    **refused(
        "the base model generates, and only its adapters have other tasks",
        runner=("auto", "generate"), task=("auto", "generate"), convert=("auto", "none"),
        pooler_config=None, override_pooler_config=None, diffusion_config=None,
    ),
    **refused(
        "vLLM's plugins and classes cannot run here",
        model_class_overrides=None, io_processor_plugin=None, reasoning_parser_plugin=None,
        logits_processors=[], logits_processor_pattern=None, scheduler_cls=None,
        worker_cls="auto", worker_extension_cls=None,
    ),

    # Compiling and kernels.
    **logged(
        "the engine plans its own compiling, which compile and cuda_graphs turn off",
        optimization_level=2, compilation_config=None, performance_mode="balanced",
        cudagraph_capture_sizes=[], cuda_graph_sizes=[], max_cudagraph_capture_size=None,
        max_seq_len_to_capture=8192, jit_monitor_mode="warn", jit_monitor_verbose=False,
    ),
    **logged(
        "the engine chooses its own kernels",
        attention_backend="auto", attention_config=None, disable_cascade_attn=(False, True),
        kernel_config=None, ir_op_priority=None, linear_backend="auto", moe_backend="auto",
        sparse_indexer_topk_backend="auto", enable_flashinfer_autotune=False, monokernel=False,
        gdn_prefill_backend=None, kda_prefill_backend="auto", kda_decode_backend="auto",
        mamba_config=None, mamba_backend="triton", mamba_prefill_backend="triton",
        mamba_ssu_algorithm=None, use_replayssm=False, replayssm_buffer_len=16,
        use_fp64_gumbel=False, engram_config=None, additional_config=None,
    ),

    # Scheduling.
    **refused("priority is always honoured", scheduling_policy=("fcfs", "priority")),
    **logged("long prompts always run in chunks", enable_chunked_prefill=True),
    **logged(
        "max_num_seqs and max_num_batched_tokens are the scheduler's only settings",
        max_num_scheduled_tokens=None, max_num_active_seqs=None, watermark=0,
        long_prefill_token_threshold=0, long_prefill_token_threshold_adaptive=False,
        max_num_partial_prefills=1, max_long_partial_prefills=1, scheduler_reserve_full_isl=True,
        prefill_schedule_interval=1, enable_prefill_hold=False, prefill_hold_ttft_weight=1,
        prefill_hold_max_wait=1, cache_aware_admission_window=0,
        cache_aware_admission_threshold=0.5, async_scheduling=True, async_scheduling_depth=2,
        stream_interval=1, num_scheduler_steps=1, multi_step_stream_outputs=True,
        scheduler_delay_factor=0, num_lookahead_slots=0, disable_async_output_proc=False,
        renderer_num_workers=None, tokenizer_pool_size=0,
    ),
    **logged(
        "only serve limits its queue, by --max-queued-requests",
        max_num_queued_reqs=None, max_num_queued_tokens=None,
    ),

    # Memory.
    **logged("the KV cache has pages of 64 tokens", block_size=64, prefix_match_unit=None),
    **logged("kv_cache_memory_bytes sizes the KV cache", num_gpu_blocks_override=None),
    **logged(
        "the engine lays out its own KV cache and recurrent state",
        prefix_caching_hash_algo="sha256", prefix_cache_retention_interval=0,
        enable_extensible_kv_cache=False, disable_hybrid_kv_cache_manager=False,
        kv_sharing_fast_prefill=False, swa_bounded_replay=True, use_v2_block_manager=True,
        mamba_cache_dtype="auto", mamba_ssm_cache_dtype="auto", mamba_cache_mode=None,
        mamba_block_size=None, enable_mamba_shared_prefix_checkpoint=False,
        enable_mamba_cache_stochastic_rounding=False, mamba_cache_philox_rounds=0,
        enable_cumem_allocator=False,
    ),
    **logged(
        "the KV cache stays on the device, and a preempted request is computed again",
        swap_space=(4, 0), preemption_mode="recompute", kv_offloading_size=None,
        kv_offloading_backend="native", max_num_inflight_kv_loads=None,
        max_async_kv_loads_per_step=None,
    ),
    **refused(
        "weights stay on the device: use quantization or tensor_parallel_size",
        cpu_offload_gb=0, cpu_offload_params=[], offload_backend="auto", offload_params=[],
        offload_group_size=0, offload_num_in_group=1, offload_prefetch_step=1,
    ),
    **refused(
        "engines exchange no caches", kv_transfer_config=None, ec_transfer_config=None,
    ),
    **logged(
        "a trainer sends adapters, and the routes for whole weights refuse them",
        weight_transfer_config=None,
    ),
    **refused(
        "there is one kind of sleep, which keeps the weights and frees all else",
        sleep_mode_backend="cumem", sleep_mode_offload_cudagraph=(False, True),
        sleep_preserve_parameter_names=[], enable_nccl_comm_suspend=False,
        checkpoint_prepare_on_startup=False,
    ),

    # Adapters.
    **accepted(enable_lora_embedding_modules=False, enable_mixed_moe_lora_format=False),
    **logged(_MODELS_TYPE, lora_dtype="auto"),
    **logged(
        "each adapter takes the room and the kernels that it needs",
        max_expert_lora_rank=None, lora_extra_vocab_size=256, max_lora_cls_labels=None,
        fully_sharded_loras=False, lora_split_k_reduction="atomic", specialize_active_lora=False,
    ),
    **refused(
        "an adapter is applied whole, as PEFT saved it, to the requests that name it",
        lora_target_modules=[], enable_moe_shared_loras=False, default_mm_loras=None,
        long_lora_scaling_factors=[], qlora_adapter_name_or_path=None, enable_prompt_adapter=False,
    ),

    # Several devices.
    "distributed_executor_backend": Option(
        ("mp", "uni"), Verdict.REFUSED, "ranks are processes on this machine", hints=("ray",)
    ),
    **refused("use device, or CUDA_VISIBLE_DEVICES", device_ids=[]),
    **refused(
        "only tensor_parallel_size divides a model, on one machine",
        pipeline_parallel_size=1, prefill_context_parallel_size=1, nnodes=1, node_rank=0,
    ),
    **refused(
        "use serve's --replicas",
        data_parallel_size=1, data_parallel_size_local=1, data_parallel_rank=0,
        data_parallel_start_rank=0, data_parallel_hybrid_lb=False, data_parallel_external_lb=False,
        data_parallel_multi_port_external_lb=False, enable_elastic_ep=False,
    ),
    **logged(
        "an engine has tensor parallelism only",
        enable_expert_parallel=False, enable_ep_weight_filter=False, enable_eplb=False,
        eplb_config=None, expert_placement_strategy="linear", elastic_ep_max_dp_size=None,
        all2all_backend="auto", all2all_timeout_seconds=None, enable_hc_sp=False,
        decode_context_parallel_size=1, dcp_comm_backend=None, dcp_q_replicate=False,
        dcp_kv_cache_interleave_size=1, cp_kv_cache_interleave_size=1, enable_dbo=False,
        dbo_decode_token_threshold=32, dbo_prefill_token_threshold=512, dbo_schedule=None,
        ubatch_size=0, pp_microbatch_min_tokens=4096, data_parallel_backend="mp",
        data_parallel_address=None, data_parallel_rpc_port=None, dp_sync_interval=16,
        data_parallel_coordinator_startup_timeout_seconds=120,
        disable_nccl_for_dp_synchronization=False,
    ),
    **logged(
        "the engine starts and connects its own ranks",
        master_addr="127.0.0.1", master_port=29501, cpu_distributed_timeout_seconds=None,
        disable_custom_all_reduce=False, enable_batch_sharded_sampling=False,
        enable_shm_tensor_arena=False, numa_bind=False, numa_bind_nodes=[], numa_bind_cpus=[],
        worker_use_ray=False, enable_fault_tolerance=False, fault_tolerance_config=None,
    ),

    # Images, audio and video.
    **accepted(enable_tower_connector_lora=False, interleave_mm_strings=False),
    **logged("local files are never read: send a data URL", allowed_local_media_path=None),
    **refused(
        "a prompt is text or token ids",
        enable_prompt_embeds=False, enable_mm_embeds=False, mm_encoder_only=False,
    ),
    **logged(
        "images are read, cached and encoded in one way, and audio and video are refused",
        media_io_kwargs=None, mm_processor_device="auto",
        mm_processor_cache_gb=(4, 0), mm_processor_cache_type="lru", mm_hasher_algorithm="blake3",
        disable_mm_preprocessor_cache=False, mm_shm_cache_max_object_size_mb=128,
        mm_shm_cache_buffer_name=None, mm_tensor_ipc="direct_rpc", mm_ipc_gpu_memory_gb=0,
        mm_device_do_normalize=True, mm_encoder_tp_mode="weights", mm_encoder_attn_backend=None,
        mm_encoder_attn_dtype=None, mm_encoder_fp8_scale_path=None,
        mm_encoder_fp8_scale_save_path=None, mm_encoder_fp8_scale_save_margin=1.5,
        mm_encoder_fp8_scale_save_every_wrap=False, skip_mm_profiling=(False, True),
        video_pruning_rate=None, video_pruning_method="evs", disable_chunked_mm_input=False,
        encoder_cache_size=None, ec_manager_config=None,
    ),

    # Answers.
    **logged("only the server limits log-probabilities", max_logprobs=(20, -1)),
    **refused("use a request's logit_bias or bad_words", masked_token_ids=[]),
    **refused("answers carry no watermark", watermark_config=None),
    **refused(
        "an output has tokens, text and log-probabilities only",
        enable_return_routed_experts=False, return_sampling_mask=False, aux_output_config=None,
        enable_trace_replay=False, per_request_spec_decode_metrics="none",
    ),
    **refused("give it to `chat`, or to serve", chat_template=None, chat_template_config=None),
    **refused("use serve's --reasoning-parser", reasoning_parser=None, reasoning_config=None),
    **refused("it must be a dict", structured_outputs_config=None),
    **logged("llguidance enforces every grammar", guided_decoding_backend=("auto", "guidance")),
    **refused(
        "use speculative_config",
        speculative_model=None, num_speculative_tokens=None, ngram_prompt_lookup_min=None,
        ngram_prompt_lookup_max=None, speculative_draft_tensor_parallel_size=1,
    ),

    # Logs and metrics.
    **accepted(disable_log_requests=False, disable_log_stats=False),
    **logged("prompts and answers are never logged", enable_log_requests=False),
    **logged("only the server names its model", served_model_name=[]),
    **logged(
        "the log goes through Python's `logging`, under the name compiled_lora",
        log_level=None, logging_config=None, log_config_file=None, aggregate_engine_logging=False,
        enable_logging_iteration_details=False,
    ),
    **logged(
        "there are no traces, profiles or events, and the metrics are fixed",
        otlp_traces_endpoint=None, collect_detailed_traces=[], profiler_config=None,
        enable_layerwise_nvtx_tracing=False, ray_workers_use_nsight=False, watchdog_config=None,
        kv_events_config=None, ec_events_config=None, show_hidden_metrics_for_version=None,
        kv_cache_metrics=False, kv_cache_metrics_sample=0.01, cudagraph_metrics=False,
        custom_histogram_buckets=None, enable_mfu_metrics=False, enable_mm_processor_stats=False,
    ),
    **logged("SIGTERM always gives open requests 600 s", shutdown_timeout=(0, 600)),
    **logged("environment variables are not checked", fail_on_environ_validation=False),
    **refused("use skip_tokenizer_init", tokens_only=False),
}

KEYS: Final[dict[str, Table]] = {
    "structured_outputs_config": {
        "backend": SETTINGS["guided_decoding_backend"],
        "reasoning_parser": SETTINGS["reasoning_parser"],
        "reasoning_parser_plugin": SETTINGS["reasoning_parser_plugin"],
        **accepted(disable_any_whitespace=False),
        **refused("say so in the schema", disable_additional_properties=False),
        **refused("a grammar starts after the reasoning", enable_in_reasoning=False),
    },
    "speculative_config": {
        **logged(
            "a draft runs on one device, with the target's settings, and its answers are the same",
            draft_tensor_parallel_size=1, draft_decode_context_parallel_size=1,
            draft_enable_eplb=True, draft_load_config=None, enforce_eager=False,
            max_model_len=None, quantization=None, draft_lm_head_quantization=None,
            kv_cache_dtype="auto", attention_backend=None, moe_backend=None,
            use_local_argmax_reduction=False, draft_sample_method="greedy",
            draft_temperature_scale=None, prefill_skip_draft_verification=False,
            prefill_context_kv_only=False, disable_padded_drafter_batch=False,
        ),
        **logged(
            "`adaptive` chooses how much is drafted",
            num_speculative_tokens_per_batch_size=None, enable_adaptive_verification=False,
            disable_by_batch_size=None,
        ),
        **refused("drafts never change what is drawn", rejection_sample_method="standard"),
        **refused("tokens are drafted one by one", parallel_drafting=False),
    },
}
"""The keys that we lack, of the settings that are dicts."""
# fmt: on
