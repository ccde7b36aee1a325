"""Accepts the command line of pretrain_prefix_lm.py of BigScience's Megatron-DeepSpeed."""

import os

from megalm.compat.run import EXPORT, global_batch, run
from megalm.compat.table import Call, Option, Program, Values

IGNORED_SWITCHES = """deepspeed-activation-checkpointing log-timers-to-tensorboard log-batch-size-to-tensorboard
log-validation-ppl-to-tensorboard log-params-norm log-num-zeros-in-grad no-masked-softmax-fusion no-bias-gelu-fusion
no-bias-dropout-fusion no-query-key-layer-scaling attention-softmax-in-fp32 accumulate-allreduce-grads-in-fp32
no-pipeline-parallel mmap-warmup override-lr-scheduler"""
IGNORED_NUMBERS = "tensorboard-queue-size tensorboard-log-interval num-workers make-vocab-size-divisible-by"

OPTIONS = {
    "log-interval": Option(int, 100, "log_interval"),
    "checkpoint-in-cpu": Option(bool, to="offload_activations"),
    "partition-activations": Option(bool, to="sequence_parallel"),
    "cpu-optimizer": Option(bool, to="offload_optimizer"),
    # Accepted for compatibility, with no effect.
    "optimizer": Option(choices=("adam",)),
    "data-impl": Option(choices=("mmap", "infer")),
    "dataloader-type": Option(choices=("single",)),
    "position-embedding-type": Option(choices=("absolute",)),
    **dict.fromkeys(IGNORED_SWITCHES.split(), Option(bool)),
    **dict.fromkeys(IGNORED_NUMBERS.split(), Option(int)),
}


def translate(call: Call) -> Values:
    flags = call.native
    values: Values = {"arch": "gpt2", "prefix_lm": True, "fp32": True}
    if "micro_batch_size" in flags:  # Upstream's default global batch is one micro-batch per DP rank.
        model_parallel = flags.get("tp", 1) * flags.get("pp", 1) * flags.get("cp", 1)
        values["global_batch_size"] = max(1, global_batch(call, flags["micro_batch_size"]) // model_parallel)
    if flags.get("fp16") and not (flags.get("loss_scale") or flags.get("deepspeed_config")):
        values["initial_loss_scale"] = 2**32
    if flags.get("save") and not flags.get("skip_train"):
        values["export_to"] = os.path.join(flags["save"], EXPORT)
    return values


PROGRAM = Program("prefix_lm", __doc__, "pretrain", OPTIONS, translate)

if __name__ == "__main__":
    run(PROGRAM)
