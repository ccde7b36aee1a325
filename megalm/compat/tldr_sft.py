"""Accepts the command line of sft.py of summarize_from_feedback_details."""

from megalm.compat import tldr
from megalm.compat.run import run
from megalm.compat.table import Call, Option, Program, Values
from megalm.tasks.reward.data import REFERENCE_TOKENS

OPTIONS = tldr.stage_options("sft", "models/sft_model", accumulation=16) | {
    "response_length": Option(int, tldr.RESPONSE_LENGTH, least=1),
    "task.response_length": Option(int, least=1),
    "temperature": Option(float, tldr.EVAL_TEMPERATURE, least=0),
    "task.temperature": Option(float, least=0),
    "total_episodes": Option(int),  # Upstream replaces it with the data set's size.
}


def translate(call: Call) -> Values:
    values = tldr.stage_values(call, call["base_model"]) | tldr.schedule(call)
    values |= tldr.data_values(call, tldr.queries(call), ("validation", "test"))
    if call["run_eval"]:
        values["prompt_column"] = tldr.QUERY_TOKENS
        values["eval_temperature"] = call.first("task.temperature", "temperature")
        values["eval_new_tokens"] = call.first("task.response_length", "response_length")
    return values | {"token_column": REFERENCE_TOKENS, "loss_on": "all", "epochs": call["num_train_epochs"]}


PROGRAM = Program("tldr_sft", __doc__, "sft", OPTIONS, translate)

if __name__ == "__main__":
    run(PROGRAM)
