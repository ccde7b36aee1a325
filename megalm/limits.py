"""The largest values of the settings whose size drives a loop or an allocation. docs/training.md lists them."""

WHOLE_NUMBER = 2**63 - 1  # The limit of every whole-number flag that LIMITS does not list, except a seed.
LOCAL_RANKS = 512
SCHEDULE_PASSES = 20_000  # Stages x micro-batches in a drawing of `megalm schedule`.
LONGEST_RANGE = 100_000  # The numbers in one FIRST-LAST of a flag.
SETTINGS_FILE_BYTES = 16 * 2**20

# The names are those of flags, or of ModelConfig's fields for config.json.
_NAMES_BY_LIMIT = {
    2**12: "num_layers pipeline_chunks mlp_tiles tp_comm_chunks workers ppo_epochs verify_steps",
    2**14: "num_attention_heads num_query_groups num_experts moe_router_topk ep num_generations num_iterations",
    2**16: "kv_channels num_labels skip_grad_norm_window",
    2**18: "hidden_size",
    2**20: "tp pp cp dp gpus gpus_per_node make_vocab_size_divisible_by loss_by_position sample_mb",
    2**22: "ffn_hidden_size moe_ffn_hidden_size moe_shared_expert_intermediate_size "
    "micro_batch_size global_batch_size batch_size rollout_batch_size minibatches",
    2**24: "vocab_size",
    10**8: "distributed_timeout_minutes",  # Deadlines are 64-bit counts of nanoseconds, which end in 2262.
    2**27: "seq_length max_position_embeddings rotary_original_length max_new_tokens eval_new_tokens",
    2**30: "micro_batch_tokens epochs",
    2**127: "loss_scale initial_loss_scale min_loss_scale",
}
LIMITS = {name: limit for limit, names in _NAMES_BY_LIMIT.items() for name in names.split()}
