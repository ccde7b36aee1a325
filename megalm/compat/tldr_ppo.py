"""Accepts the command line of ppo.py and ppo_left_padding.py of summarize_from_feedback_details."""

from megalm.compat import tldr
from megalm.compat.run import run
from megalm.compat.table import Call, Option, Program, Values
from megalm.errors import UserError

OFFLOADED_MODEL = "EleutherAI/pythia-6.9b-deduped"  # Upstream always offloads this size's frozen models.

OPTIONS = tldr.stage_options("ppo_left_padding", "models/ppo_model", accumulation=64) | {
    "sft_model_path": Option(),
    "reward_model_path": Option(to="reward_model"),
    "offload": Option(bool),
    "total_episodes": Option(int, 1_000_000, least=1),
    "local_rollout_forward_batch_size": Option(int, 64, "rollout_batch_size"),
    "nminibatches": Option(int, 1, least=1),
    "response_length": Option(int, tldr.RESPONSE_LENGTH, least=1),
    "temperature": Option(float, 0.7),
    "penalty_reward_value": Option(float, -1),
    "non_eos_penalty": Option(bool, True),
    "ppo.kl_coef": Option(float, 0.05, least=0),
    "reward.use_adaptive_kl": Option(bool),
    "reward.adaptive_kl.target": Option(float, 6.0),
    "reward.adaptive_kl.horizon": Option(int, 10000),
    "ppo.noptepochs": Option(int, 4, "ppo_epochs"),
    "ppo.vf_coef": Option(float, 0.1, "value_coef"),
    "ppo.cliprange": Option(float, 0.2, "clip_range"),
    "ppo.cliprange_value": Option(float, 0.2, "value_clip_range"),
    "ppo.gamma": Option(float, 1.0, "gamma"),
    "ppo.lam": Option(float, 0.95, "gae_lambda"),
    "ppo.whiten_rewards": Option(bool, False, "whiten_rewards"),
    # The names in upstream's earlier versions.
    "reward.kl_coef": Option(float, 0.05, least=0),
    "task.query_length": Option(int, 512, least=1),
    "task.response_length": Option(int, least=1),
    "task.temperature": Option(float),
    "task.penalty_reward_value": Option(float),
    # Accepted for compatibility, with no effect.
    **dict.fromkeys(("ppo.nminibatches", "mini_batch_size", "local_mini_batch_size"), Option(int)),
}


def translate(call: Call) -> Values:
    if not (call["reward_model_path"] or "reward_function" in call.native):
        raise UserError("there is no reward. Give --reward_model_path, the reward stage's --output_dir.")
    values = tldr.stage_values(call, call["sft_model_path"] or call["base_model"], call["nminibatches"])
    values |= tldr.data_values(call, tldr.queries(call), ("validation", "test"))
    new_tokens = call.native.get("max_new_tokens") or call.first("task.response_length", "response_length")
    penalty = call.first("task.penalty_reward_value", "penalty_reward_value") if call["non_eos_penalty"] else "none"
    if call["reward.use_adaptive_kl"]:
        values |= {"kl_target": call["reward.adaptive_kl.target"], "kl_horizon": call["reward.adaptive_kl.horizon"]}
    if call["deepspeed"]:
        offloaded = call["offload"] or call["base_model"] == OFFLOADED_MODEL or None
        values |= {"frozen_dtype": "bf16", "shard_frozen": offloaded, "offload_frozen": offloaded}
    if not {"train_iters", "train_samples", "epochs"} & call.native.keys():
        values["train_iters"] = tldr.updates(call, values["global_batch_size"])
    return values | {
        "token_column": tldr.QUERY_TOKENS,
        "seq_length": call["task.query_length"] + new_tokens,
        "max_new_tokens": new_tokens,
        "temperature": call.first("task.temperature", "temperature"),
        "kl_coef": call.first("reward.kl_coef", "ppo.kl_coef"),
        "missing_eos_penalty": penalty,
        "minibatches": call["nminibatches"],
        "lr_decay_style": "linear",  # Upstream's PPO ignores --scheduler.
        "eval_temperature": tldr.EVAL_TEMPERATURE if call["run_eval"] else None,
    }


PROGRAM = Program("tldr_ppo", __doc__, "ppo", OPTIONS, translate)

if __name__ == "__main__":
    run(PROGRAM)
