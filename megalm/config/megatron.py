"""Megatron's flags that are not megalm's own. Each has no effect here, is translated, or is refused with advice."""

from collections.abc import Callable
from typing import Any

from megalm.config.flags import Flag, flag_name
from megalm.config.refusals import Refusals
from megalm.errors import UserError

Values = dict[str, Any]

# Flags that change only speed, memory or logging, or that ask for what megalm always does, by how many values they
# take. --apply-layernorm-1p and --apply-query-key-layer-scaling compute the same function in another way.
IDLE_SWITCHES = """
    use_mcore_models use_legacy_models use_flash_attn use_flash_attn_v1 use_flash_attn_v2 use_flash_attn_triton
    no_masked_softmax_fusion no_bias_gelu_fusion no_bias_swiglu_fusion no_bias_dropout_fusion no_rope_fusion
    no_gradient_accumulation_fusion no_gradient_reduce_div_fusion no_persist_layer_norm cross_entropy_loss_fusion
    use_te_activation_func use_te_rng_tracker te_rng_tracker fused_single_qkv_rope disable_jit_fuser
    enable_cuda_graph external_cuda_graph enable_experimental deterministic_mode

    apply_layernorm_1p apply_query_key_layer_scaling no_query_key_layer_scaling attention_softmax_in_fp32
    accumulate_allreduce_grads_in_fp32 grad_reduce_in_bf16 fp16_lm_cross_entropy calculate_per_token_loss
    disable_bf16_reduced_precision_matmul use_precision_aware_optimizer

    overlap_grad_reduce overlap_param_gather overlap_param_gather_with_optimizer_step no_align_grad_reduce
    no_align_param_gather ddp_pad_buckets_for_high_nccl_busbw ddp_reduce_scatter_with_fp32_accumulation
    ddp_average_in_collective no_contiguous_buffers_in_local_ddp use_contiguous_buffers_in_ddp use_nccl_ub
    disable_symmetric_registration use_sharp use_megatron_fsdp use_custom_fsdp fsdp_double_buffer
    enable_full_sharding_in_hsdp torch_fsdp2_no_reshard_after_forward disable_gloo_process_groups use_tp_pp_dp_mapping

    tp_comm_overlap_rs_dgrad disable_tp_comm_overlap_ag disable_tp_comm_overlap_rs
    disable_tp_comm_bulk_dgrad disable_tp_comm_bulk_wgrad disable_tp_comm_split_ag disable_tp_comm_split_rs
    no_async_tensor_model_parallel_allreduce no_clone_scatter_output_in_embedding

    overlap_p2p_communication no_overlap_p2p_communication overlap_p2p_communication_warmup_flush use_ring_exchange_p2p
    no_scatter_gather_tensors_in_pipeline defer_embedding_wgrad_compute delay_wgrad_compute no_pipeline_parallel
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split standalone_embedding_stage

    distribute_saved_activations distribute_checkpointed_activations partition_activations contiguous_checkpointing
    deepspeed_activation_checkpointing synchronize_each_layer fine_grained_activation_offloading
    use_torch_optimizer_for_cpu_offload overlap_cpu_optimizer_d2h_h2d no_pin_cpu_grads no_pin_cpu_params
    zero_reduce_scatter zero_contigious_gradients use_pin_memory scattered_embeddings split_transformers
    memory_centric_tiled_linear disable_mem_efficient_ln use_flash_attn_builder no_delay_grad_reduce delay_param_gather
    use_cpu_initialization init_model_with_meta_device no_initialization manual_gc no_manual_gc_eval

    moe_grouped_gemm moe_use_legacy_grouped_gemm moe_permute_fusion moe_router_fusion moe_shared_expert_overlap
    moe_enable_deepep moe_layer_recompute moe_per_layer_logging overlap_moe_expert_parallel_comm

    async_save use_dist_ckpt use_persistent_ckpt_worker auto_detect_ckpt_format ckpt_fully_parallel_save
    no_ckpt_fully_parallel_save ckpt_fully_parallel_load ckpt_assume_constant_structure
    dist_ckpt_optim_fully_reshardable distrib_optim_fully_reshardable_mem_efficient no_save_optim no_save_rng
    no_load_rng use_checkpoint_args override_opt_param_scheduler override_lr_scheduler exit_signal_handler
    adlr_autoresume enable_ft_package universal_checkpoint calc_ft_timeouts

    no_mmap_bin_files mmap_warmup no_create_attention_mask_in_dataloader legacy_tokenizer

    log_throughput log_progress log_energy log_params_norm log_num_zeros_in_grad log_max_attention_logit log_straggler
    disable_straggler_on_startup log_timers_to_tensorboard log_batch_size_to_tensorboard log_memory_to_tensorboard
    log_validation_ppl_to_tensorboard log_world_size_to_tensorboard log_optimizer_states_to_tensorboard
    no_log_loss_scale_to_tensorboard no_log_learnig_rate_to_tensorboard no_barrier_with_level_1_timing no_one_logger
    one_logger_async use_pytorch_profiler record_memory_history profile_backward run_workload_inspector_server
    no_check_for_nan_in_loss_and_grad check_for_spiky_loss check_for_large_grads
"""
IDLE_WITH_A_VALUE = """
    transformer_impl attention_backend cross_entropy_fusion_impl cuda_graph_impl cuda_graph_warmup_steps
    main_grads_dtype main_params_dtype exp_avg_dtype exp_avg_sq_dtype muon_fp32_matmul_prec

    DDP_impl ddp_num_buckets ddp_bucket_size suggested_communication_unit_size
    nccl_communicator_config_path sharp_enabled_group distributed_timeout_seconds_after_init tp_comm_overlap_cfg
    tp_comm_bootstrap_backend pipeline_model_parallel_comm_backend pipeline_model_parallel_layout pp_partition_method
    decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers wgrad_deferral_limit
    microbatch_group_size_per_virtual_pipeline_stage train_sync_interval

    recompute_method recompute_num_layers checkpoint_num_layers activations_checkpoint_num_layers
    cpu_offloading_num_layers optimizer_offload_fraction empty_unused_memory_level manual_gc_interval
    zero_reduce_bucket_size zero_allgather_bucket_size tile_factor remote_device

    moe_token_dispatcher_type moe_deepep_num_sms moe_flex_dispatcher_backend

    ckpt_format dist_ckpt_format dist_ckpt_strictness adlr_autoresume_interval

    data_impl num_workers num_dataset_builder_threads mid_level_dataset_surplus object_storage_cache_path
    tiktoken_pattern

    logging_level log_level log_level_replica timing_log_level timing_log_option log_memory_interval
    tensorboard_log_interval tensorboard_queue_size straggler_ctrlr_port straggler_minmax_count one_logger_project
    one_logger_run_name app_tag_run_name app_tag_run_version config_logger_dir memory_snapshot_path rerun_mode
    check_weight_hash_across_dp_replicas_interval
"""
IDLE_WITH_VALUES = """
    recompute_modules offload_modules cuda_graph_scope high_priority_stream_groups profile_ranks
"""

# Flags that are accepted with only the value that describes megalm: that value, and why no other will do.
ONLY_VALUE = {
    "muon_scalar_optimizer": ("adam", "what Muon does not train is always trained by AdamW."),
    "weight_decay_incr_style": ("constant", "weight decay is constant."),
    "dataloader_type": ("single", "samples are read in one shuffled order."),
    "rope_type": ("rope", "use --rotary-scaling yarn."),
    "softmax_type": ("vanilla", "attention has no sinks."),
    "vocab_extra_ids": ("0", "use a larger --vocab-size."),
    "moe_router_dtype": ("fp32", "routing is always in fp32."),
    "expert_tensor_parallel_size": ("1", "each rank holds whole experts. Use a larger --ep."),
}
ZERO_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
LLAMA3_FACTOR, LLAMA3_LENGTH = 8.0, 8192


def _llama3_scaling(_: bool, given: Values) -> Values:
    return {
        "rotary_scaling": "llama3",
        "rotary_scaling_factor": given.get("rotary_scaling_factor", LLAMA3_FACTOR),
        "rotary_original_length": given.get("rotary_original_length", LLAMA3_LENGTH),
    }


def _no_position_embedding(_: bool, given: Values) -> Values:
    if not (given.get("position_embedding_type") == "rope" or given.get("use_rotary_position_embeddings")):
        raise UserError("--no-position-embedding needs --position-embedding-type rope.")
    return {}


def _no_load_optim(_: bool, given: Values) -> Values:
    """Scripts give this flag with --load equal to --save. A run resumes with its own optimizer state."""
    if given.get("load") not in (None, given.get("save")):
        raise UserError("--no-load-optim cannot apply to --load, which resumes. Use --init-from to load weights alone.")
    return {}


def _virtual_stages(layers_each: int, given: Values) -> Values:
    name = "--num-layers-per-virtual-pipeline-stage"
    if "num_layers" not in given:
        raise UserError(f"{name} needs --num-layers. Give it, or use --pipeline-chunks.")
    # With these flags, Megatron counts the embedding and the loss as a layer each.
    first, last = (int(given.get(f"account_for_{part}_in_pipeline_split", 0)) for part in ("embedding", "loss"))
    layers, pp = given["num_layers"] + first + last, given.get("pp", 1)
    chunks, rest = divmod(layers, pp * layers_each)
    if rest or pp == 1:
        raise UserError(f"{name} {layers_each} x --pp {pp} must divide the {layers} layers, with --pp 2 or more.")
    counts = (layers_each - first, *[layers_each] * (pp * chunks - 2), layers_each - last)
    schedule = "interleaved" if chunks > 1 else "1f1b"
    return {"pipeline_schedule": schedule, "pipeline_chunks": chunks, "pipeline_layers": counts}


def _muon_tp_mode(mode: str, _: Values) -> Values:
    if mode.lower() not in ("duplicated", "distributed"):
        raise UserError(f"--muon-tp-mode cannot be {mode!r}: Muon always orthogonalises whole matrices. Drop it.")
    return {}


# For each translated flag: its type, and the megalm flags that follow from its value and from all the given flags.
TRANSLATED: dict[str, tuple[type, Callable[[Any, Values], Values]]] = {
    "use_rotary_position_embeddings": (bool, lambda *_: {"position_embedding_type": "rope"}),
    "no_position_embedding": (bool, _no_position_embedding),
    "no_load_optim": (bool, _no_load_optim),
    "use_rope_scaling": (bool, _llama3_scaling),
    "rotary_seq_len_interpolation_factor": (
        float,
        lambda factor, _: {"rotary_scaling": "linear", "rotary_scaling_factor": factor},
    ),
    "group_query_attention": (bool, lambda _, given: {"num_query_groups": given.get("num_query_groups", 1)}),
    "num_layers_per_virtual_pipeline_stage": (int, _virtual_stages),
    "ds_sequence_parallel_size": (int, lambda size, _: {"cp": size}),
    "encoder_seq_length": (int, lambda length, _: {"seq_length": length}),
    "recompute_activations": (bool, lambda *_: {"recompute_granularity": "selective"}),
    "activations_checkpoint_method": (str, lambda *_: {"recompute_granularity": "full"}),
    "use_distributed_optimizer": (bool, lambda _, given: {} if _shards_more(given) else {"zero_stage": 1}),
    "use_torch_fsdp2": (bool, lambda *_: {"zero_stage": 3}),
    "data_parallel_sharding_strategy": (str, lambda strategy, _: {"zero_stage": ZERO_STAGES[strategy]}),
    "muon_tp_mode": (str, _muon_tp_mode),
    "save_retain_interval": (int, lambda every, given: {"keep_every": every, "keep_last": given.get("keep_last", 1)}),
}

# A translated flag gives way to a flag of megalm's that disagrees with it only in these, which leave the result alone.
OVERRIDABLE = ("zero_stage", "recompute_granularity", "pipeline_schedule", "pipeline_chunks", "pipeline_layers")


def _shards_more(given: Values) -> bool:
    names = ("use_torch_fsdp2", "offload_parameters")
    return any(map(given.get, names)) or given.get("data_parallel_sharding_strategy", "no_shard") != "no_shard"


def _flag(name: str, kind: type, many: bool = False) -> Flag:
    choices = tuple(ZERO_STAGES) if name == "data_parallel_sharding_strategy" else ()
    return Flag(name, "", kind, choices, many, None, least=1)


FLAGS = {
    **{name: _flag(name, bool) for name in IDLE_SWITCHES.split()},
    **{name: _flag(name, str) for name in (*IDLE_WITH_A_VALUE.split(), *ONLY_VALUE)},
    **{name: _flag(name, str, many=True) for name in IDLE_WITH_VALUES.split()},
    **{name: _flag(name, kind) for name, (kind, _) in TRANSLATED.items()},
}


def translate(theirs: Values, ours: Values, refusals: Refusals) -> tuple[Values, list[str]]:
    """megalm's flags with those that Megatron's imply, and the names of Megatron's that have no effect."""
    values = dict(ours)
    idle = []
    if theirs.get("group_query_attention") is False:  # Without this flag, Megatron ignores the number of groups.
        values.pop("num_query_groups", None)
    for name, value in theirs.items():
        if value is False:
            continue
        if name in ONLY_VALUE and value.lower() != ONLY_VALUE[name][0]:
            refusals.add(f"{flag_name(name)} cannot be {value!r}: {ONLY_VALUE[name][1]}")
            continue
        with refusals.collecting():
            implied = TRANSLATED[name][1](value, ours | theirs) if name in TRANSLATED else {}
            disputed = [key for key, wanted in implied.items() if values.get(key, wanted) != wanted]
            if key := next((key for key in disputed if key not in OVERRIDABLE), None):
                raise UserError(
                    f"{flag_name(name)} means {flag_name(key)} {implied[key]}, but another flag gives {values[key]}. "
                    "Drop one of them."
                )
            if implied and not disputed:
                values |= implied
            else:
                idle.append(flag_name(name))
    if values.get("pipeline_chunks", 1) > 1:  # Megatron has no flag for the schedule: virtual stages imply it.
        values.setdefault("pipeline_schedule", "interleaved")
    return values, idle


_ADVICE = {
    "moe_expert_capacity_factor moe_pad_expert_input_to_capacity moe_token_drop_policy": "no token is ever dropped.",
    "moe_router_num_groups moe_router_group_topk": "a token picks among all the experts.",
    "moe_use_upcycling moe_upcycling_granularity": "give the dense model as --init-from, with --num-experts.",
    "moe_input_jitter_eps moe_router_force_load_balancing": "the router adds no noise.",
    "fp8 fp8_* *_fp8_* *mxfp8* fp4* first_last_layers_bf16 *_in_bf16": "fp8 and fp4 are not supported. Use --bf16.",
    "decoupled_lr decoupled_min_lr": "a separate learning rate for the embeddings is not supported.",
    "sgd_momentum lion_*": "the optimizer is AdamW or Muon.",
    "muon_no_split_qkv": "Muon always orthogonalises Q, K and V apart. Drop it.",
    "start_weight_decay end_weight_decay": "weight decay is constant. Use --weight-decay.",
    "mock_data": "give real data with --data-path; `megalm plan` and `megalm verify` need none.",
    "data_args_path per_split_data_args_path": "list the sources under `data-path` in a --config file.",
    "finetune pretrained_checkpoint": "use --init-from to load weights alone.",
    "ckpt_step": "give that step's folder as --load.",
    "exit_on_missing_checkpoint": "a --load without a checkpoint is an error, unless it is also --save.",
    "use_checkpoint_opt_param_scheduler use_checkpoint_lr_scheduler": "the flags always set the learning rate.",
    "non_persistent_* replication*": "use --save-interval with --keep-last and --keep-every.",
    "inprocess_*": "use torchrun's restarts, or `megalm submit`.",
    "trust_remote_code": "loading never runs code from a file.",
    "batch_size": "use --micro-batch-size and --global-batch-size.",
    "train_tokens": "this command counts its length in --epochs, --train-iters or --train-samples.",
    "lr_*_tokens": "the learning-rate schedule counts steps or samples, as in --lr-decay-samples.",
    "skip_train_iteration_range": "use --iterations-to-skip, which takes ranges such as 120-125.",
    "full_validation": "use a large --eval-iters, which is capped at one epoch.",
    "padded_vocab_size pad_vocab_size_to": "use --vocab-size.",
    "fp32_residual_connection": "hidden states have the run's precision. Use --fp32.",
    "init_method_xavier_uniform embedding_init_method_std": "all weights are drawn with --init-method-std.",
    "squared_relu quick_geglu glu_activation geglu": "the MLP has GELU, or SwiGLU with --swiglu. gemma3 has GeGLU.",
    "window_size": "use --sliding-window, which also counts the current token: 127,0 becomes 128.",
    "multi_latent_attention q_lora_rank kv_lora_rank": "multi-latent attention is not supported.",
    "mtp_*": "multi-token prediction is not supported.",
    "mamba_* hybrid_* is_hybrid_model spec": "only transformer layers are supported.",
    "rotary_interleaved": "rotary embeddings pair the two halves of a head.",
    "no_rope_freq": "use --arch smollm3, in which every fourth layer has no rotary embeddings.",
    "apply_residual_connection_post_layernorm embed_layernorm": "--arch decides where the norms are.",
    # The names in Hugging Face's config.json.
    "num_hidden_layers n_layer": "use --num-layers.",
    "intermediate_size": "use --ffn-hidden-size.",
    "head_dim": "use --kv-channels.",
    "rope_theta": "use --rotary-base.",
    "rms_norm_eps layer_norm_eps": "use --norm-epsilon.",
    "tie_*embeddings*": "use --no-untie-embeddings-and-output-weights.",
}
REPLACED = {pattern: advice for patterns, advice in _ADVICE.items() for pattern in patterns.split()}
