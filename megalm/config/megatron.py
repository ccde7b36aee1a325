"""What to use in place of Megatron's flags that megalm does not have."""

_ALWAYS_ON = """use_flash_attn overlap_grad_reduce overlap_param_gather accumulate_allreduce_grads_in_fp32
attention_softmax_in_fp32 calculate_per_token_loss cross_entropy_loss_fusion async_save exit_signal_handler
log_throughput override_opt_param_scheduler"""
_SET_BY_ARCH = "disable_bias_linear add_qkv_bias qk_layernorm openai_gelu"
_FUSIONS = "no_masked_softmax_fusion no_bias_gelu_fusion no_gradient_accumulation_fusion no_rope_fusion"
_STAGE_LAYERS = "decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers"

REPLACED = {
    **dict.fromkeys(_ALWAYS_ON.split(), "it is always on. Drop it."),
    **dict.fromkeys(_SET_BY_ARCH.split(), "choose the family with --arch gpt2, neox or llama."),
    **dict.fromkeys(_FUSIONS.split(), "use --kernels torch."),
    **dict.fromkeys(_STAGE_LAYERS.split(), "use --pipeline-layers."),
    **dict.fromkeys(("position_embedding_type", "use_rotary_position_embeddings"), "use --rotary-percent, or --arch."),
    **dict.fromkeys(("recompute_method", "recompute_num_layers"), "--checkpoint-activations recomputes each layer."),
    **dict.fromkeys(("use_mcore_models", "transformer_impl", "attention_backend"), "see --kernels."),
    **dict.fromkeys(("finetune", "pretrained_checkpoint", "no_load_optim"), "use --init-from."),
    **dict.fromkeys(("cpu_optimizer", "optimizer_cpu_offload"), "use --offload-optimizer."),
    "deepspeed_activation_checkpointing": "use --checkpoint-activations.",
    "partition_activations": "--sequence-parallel splits the activations that are kept.",
    "checkpoint_in_cpu": "use --offload-activations.",
    "group_query_attention": "--num-query-groups is enough.",
    "use_distributed_optimizer": "use --zero-stage 1, which is the default with several DP ranks.",
    "recompute_activations": "use --recompute-granularity selective.",
    "num_layers_per_virtual_pipeline_stage": "use --pipeline-schedule interleaved with --pipeline-chunks.",
    "make_vocab_size_divisible_by": "the vocabulary is padded for you, and the padding never changes the loss.",
    "use_rope_scaling": "use --rotary-scaling llama3.",
    "rotary_seq_len_interpolation_factor": "use --rotary-scaling linear with --rotary-scaling-factor.",
    "optimizer": "the optimizer is always AdamW. Drop it.",
    "data_impl": "data is always memory-mapped. Drop it.",
    "num_workers": "batches are prefetched for you. Drop it.",
    "ckpt_format": "there is one format, which loads on any layout. Drop it.",
}
