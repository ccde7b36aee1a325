"""Megatron-LM's command lines: the models that they describe, and the flags that have no effect or are refused."""

import pytest
import yaml

from megalm.cli.main import main
from megalm.cli.parser import parse
from megalm.config import megatron
from megalm.config.flags import flag_name, flag_values, flags_by_name
from megalm.config.model import resolve_model
from megalm.models.hf_config import to_hf
from megalm.models.spec import parameter_count
from megalm.tasks.pretrain.config import PretrainSettings
from support.corpora import write_pair
from support.training import pretrain

# The flags of examples/gpt3/train_gpt3_175b_distributed.sh, as the shell passes them.
GPT3 = """
--num-layers 96 --hidden-size 12288 --num-attention-heads 96 --seq-length 2048 --max-position-embeddings 2048
--attention-backend auto --micro-batch-size 1 --global-batch-size 1536 --rampup-batch-size 16 16 5859375
--train-iters 500000 --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.95 --init-method-std 0.006 --clip-grad 1.0
--fp16 --lr 6.0e-5 --lr-decay-style cosine --min-lr 6.0e-6 --lr-warmup-fraction .001 --lr-decay-iters 430000
--tensor-model-parallel-size 8 --pipeline-model-parallel-size 16 --data-path data --vocab-file vocab.json
--merge-file merges.txt --split 949,50,1 --log-interval 100 --save-interval 10000 --eval-interval 1000 --save run
--load run --eval-iters 10 --tensorboard-dir logs
"""
# Those of examples/llama/train_llama3_8b_h100_fp8.sh, with the ones that megalm lacks apart.
LLAMA = """
--use-mcore-models --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
--group-query-attention --num-query-groups 8 --kv-channels 128 --seq-length 8192 --max-position-embeddings 8192
--position-embedding-type rope --rotary-base 1000000 --rotary-percent 1.0 --attention-dropout 0.0 --hidden-dropout 0.0
--swiglu --normalization RMSNorm --init-method-std 0.0134 --attention-backend fused --apply-layernorm-1p
--untie-embeddings-and-output-weights --disable-bias-linear --micro-batch-size 1 --global-batch-size 128
--train-samples 1953125000 --lr-decay-samples 1949218748 --lr-warmup-samples 3906252 --lr 0.00015 --min-lr 0.00001
--lr-decay-style cosine --clip-grad 1.0 --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.95 --bf16
--grad-reduce-in-bf16 --cross-entropy-loss-fusion --calculate-per-token-loss --manual-gc --empty-unused-memory-level 1
--exit-duration-in-mins 235 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
--tensor-model-parallel-size 1 --context-parallel-size 1 --sequence-parallel --data-path data
--tokenizer-type HuggingFaceTokenizer --tokenizer-model tokenizer --data-cache-path cache --split '99,1,0'
--no-create-attention-mask-in-dataloader --no-mmap-bin-files --num-workers 1 --vocab-size 128256 --log-interval 1
--eval-iters 32 --eval-interval 100 --save-interval 1000 --log-throughput --profile --profile-step-start 4
--profile-step-end 6 --ckpt-format torch_dist --distributed-timeout-minutes 60 --save run --load run
--tensorboard-dir logs
"""
LLAMA_LACKING = """
--decoupled-lr 5.0e-4 --decoupled-min-lr 4.5e-5 --fp8-format hybrid --fp8-amax-history-len 1024
--fp8-amax-compute-algo max --fp8-param-gather
"""
# Those of examples/mixtral/train_mixtral_8x7b_distributed.sh.
MIXTRAL = """
--use-mcore-models --disable-bias-linear --seq-length 4096 --max-position-embeddings 32768 --num-layers 32
--hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --init-method-std 0.01 --attention-dropout 0.0
--hidden-dropout 0.0 --normalization RMSNorm --position-embedding-type rope --swiglu
--untie-embeddings-and-output-weights --group-query-attention --num-query-groups 8 --no-masked-softmax-fusion
--no-position-embedding --rotary-base 1000000 --num-experts 8 --moe-router-topk 2
--moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-2 --moe-grouped-gemm
--moe-token-dispatcher-type alltoall --overlap-param-gather --overlap-grad-reduce --tokenizer-type Llama2Tokenizer
--tokenizer-model tokenizer.model --data-path data --split 99990,8,2 --micro-batch-size 1 --global-batch-size 256
--lr 1e-4 --train-iters 500000 --lr-decay-iters 320000 --lr-decay-style cosine --min-lr 1.0e-5 --weight-decay 0.1
--lr-warmup-iters 500 --clip-grad 1.0 --bf16 --tensor-model-parallel-size 1 --pipeline-model-parallel-size 4
--expert-model-parallel-size 8 --use-distributed-optimizer --sequence-parallel --log-interval 1 --save-interval 10000
--eval-interval 1000 --eval-iters 10 --save run --load run --tensorboard-dir run/tensorboard --no-load-optim
--no-load-rng
"""
SMALL = "--num-layers 4 --hidden-size 32 --num-attention-heads 4 --vocab-size 99 --seq-length 16 --train-iters 1 "
LIKE_LLAMA = "--swiglu --normalization RMSNorm --use-rotary-position-embeddings --disable-bias-linear "


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def settings_of(flags):
    return parse(PretrainSettings, flags.split(), "pretrain", "", megatron.REPLACED)


def model_of(flags):
    settings = settings_of(flags)
    return resolve_model(settings.model, None, 50257, settings.data.seq_length)


def in_transformers(config):
    """The exported config as transformers reads it, and the parameter count of the model that it builds."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    theirs = AutoConfig.for_model(**to_hf(config, "float32"))
    with torch.device("meta"):
        return theirs, AutoModelForCausalLM.from_config(theirs).num_parameters()


def refusal(flags, capsys):
    assert main(["pretrain", *flags.split(), "--print-config"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def flags_in(text):
    return {word.rstrip(".,") for word in text.split() if word.startswith("--")}


def test_the_gpt3_script_gives_gpt3(capsys):
    assert main(["pretrain", *GPT3.split(), "--print-config"]) == 0
    assert capsys.readouterr().err == "note: these flags change nothing here: --attention-backend.\n"
    config = model_of(GPT3)
    theirs, count = in_transformers(config)
    assert (theirs.model_type, theirs.n_layer, theirs.n_embd, theirs.n_positions) == ("gpt2", 96, 12288, 2048)
    assert count == parameter_count(config) == 174_604_259_328


def test_the_llama_script_gives_llama_3_8b(capsys):
    assert main(["pretrain", *LLAMA.split(), "--print-config"]) == 0
    printed, notes = capsys.readouterr()
    (note,) = notes.splitlines()
    assert {"--use-mcore-models", "--num-workers", "--ckpt-format"} < flags_in(note) and "--swiglu" not in note
    assert yaml.safe_load(printed)["arch"] == "llama"
    config = model_of(LLAMA)
    theirs, count = in_transformers(config)
    assert (theirs.model_type, theirs.num_key_value_heads, theirs.rms_norm_eps) == ("llama", 8, 1e-5)
    assert theirs.rope_parameters["rope_theta"] == 1e6 and not (theirs.attention_bias or theirs.mlp_bias)
    assert count == parameter_count(config) == 8_030_261_248


def test_the_mixtral_script_gives_mixtral_8x7b(capsys):
    assert main(["pretrain", *MIXTRAL.split(), "--print-config"]) == 0
    printed, notes = capsys.readouterr()
    assert {"--moe-grouped-gemm", "--no-load-optim"} < flags_in(notes) and "--num-experts" not in notes
    assert yaml.safe_load(printed).items() >= {"arch": "mixtral", "ep": 8, "dp": 8, "pp": 4}.items()
    config = model_of(MIXTRAL + "--vocab-size 32000")
    theirs, count = in_transformers(config)
    assert (theirs.model_type, theirs.num_local_experts, theirs.num_experts_per_tok) == ("mixtral", 8, 2)
    assert count == parameter_count(config) == 46_702_792_704


def test_no_load_optim_is_refused_where_it_would_matter(capsys):
    assert "--init-from" in refusal(MIXTRAL + "--load another", capsys)


def test_one_message_lists_exactly_the_flags_that_megalm_lacks(capsys):
    assert flags_in(refusal(LLAMA + LLAMA_LACKING, capsys)) - {"--bf16"} == flags_in(LLAMA_LACKING)


def test_faults_of_the_command_line_and_of_the_file_are_refused_together(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text("use_flash_attn: true\nmtp_num_layers: 8\nlr: fast\nnonsense: 1\n")
    line = refusal("--config run.yaml --mock-data --tokenizer-type NullTokenizer --optimizer sgd --tp 0", capsys)
    faults = ["--mtp-num-layers (run.yaml, line 2)", "line 3: --lr", "line 4: unknown flag --nonsense", "--mock-data"]
    assert all(fault in line for fault in [*faults, "NullTokenizer", "'sgd'", "--tp must"]) and "flash" not in line


@pytest.mark.parametrize(
    ("flags", "model_type", "expected"),
    [
        (LIKE_LLAMA, "llama", dict(hidden_dropout=0.1, tied=True, ffn_hidden_size=64, qkv_bias=False)),
        (LIKE_LLAMA + "--add-qkv-bias", "qwen2", dict(qkv_bias=True, mlp_bias=False, norm_epsilon=1e-5)),
        (LIKE_LLAMA + "--qk-layernorm --kv-channels 16", "qwen3", dict(qk_norm=True, qkv_bias=False)),
        (LIKE_LLAMA + "--no-disable-bias-linear", "llama", dict(qkv_bias=True, mlp_bias=True)),
        (LIKE_LLAMA + "--group-query-attention", "llama", dict(num_query_groups=1)),
        (LIKE_LLAMA + "--num-key-value-heads 2", "llama", dict(num_query_groups=2)),
        (LIKE_LLAMA + "--make-vocab-size-divisible-by 64 --tp 2", "llama", dict(vocab_size=128)),
        ("--position-embedding-type rope", "gpt_neox", dict(parallel_residual=False, rotary_percent=1)),
        ("--position-embedding-type rope --rotary-percent 0.5 --openai-gelu", "gpt_neox", dict(activation="gelu_tanh")),
        ("--position-embedding-type learned_absolute", "gpt2", dict(activation="gelu", rotary_percent=0)),
        ("--arch llama --position-embedding-type rope", "llama", dict(hidden_dropout=0, tied=False)),
    ],
)
def test_flags_describe_a_family_and_survive_printing(flags, model_type, expected, tmp_path, capsys):
    config = model_of(SMALL + flags)
    assert {name: getattr(config, name) for name in expected} == expected
    theirs, count = in_transformers(config)
    assert (theirs.model_type, count) == (model_type, parameter_count(config))
    assert main(["pretrain", *(SMALL + flags).split(), "--print-config"]) == 0
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    assert model_of("--config printed.yaml") == config
    assert resolve_model(settings_of(SMALL + flags).model, config, None, 16) == config  # As when the run resumes.


def test_megalms_own_model_flags_change_only_what_they_name():
    config = model_of(SMALL + "--swiglu --normalization RMSNorm --rotary-percent 1 --num-query-groups 2")
    assert (config.arch, config.mlp_bias, config.num_query_groups) == ("gpt2", True, 2)


def test_group_query_attention_turned_off_in_a_file_gives_full_attention(tmp_path):
    (tmp_path / "run.yaml").write_text("group_query_attention: false\nnum_query_groups: 1\n")
    assert model_of(SMALL + "--config run.yaml").num_query_groups == 4


def test_rope_scaling_gives_megatrons_frequencies():
    scaling = model_of(SMALL + LIKE_LLAMA + "--use-rope-scaling --max-position-embeddings 131072").rotary_scaling
    assert (scaling.kind, scaling.factor, scaling.original_length) == ("llama3", 8, 8192)
    assert model_of(SMALL + LIKE_LLAMA + "--use-rope-scaling --rope-scaling-factor 32").rotary_scaling.factor == 32
    scaling = model_of(SMALL + LIKE_LLAMA + "--rotary-seq-len-interpolation-factor 4").rotary_scaling
    assert (scaling.kind, scaling.factor) == ("linear", 4)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--pp 2 --num-layers-per-virtual-pipeline-stage 1", dict(pipeline_schedule="interleaved", pipeline_chunks=2)),
        ("--pp 2 --num-layers-per-virtual-pipeline-stage 2", dict(pipeline_schedule="1f1b", pipeline_layers=(2, 2))),
        ("--pp 2 --num-virtual-stages-per-pipeline-rank 2", dict(pipeline_schedule="interleaved")),
        ("--recompute-activations", dict(recompute_granularity="selective")),
        ("--use-distributed-optimizer --zero-stage 3", dict(zero_stage=3)),
        ("--use-distributed-optimizer --data-parallel-sharding-strategy optim_grads", dict(zero_stage=2)),
        ("--save run --save-retain-interval 50", dict(keep_every=50, keep_last=1)),
        ("--save run --save-retain-interval 50 --keep-last 3", dict(keep_every=50, keep_last=3)),
        ("--ds-sequence-parallel-size 2", dict(cp=2)),
        ("--profile-ranks 0 1 --recompute-method uniform --optimizer adam --lr 2", dict(lr=2)),
    ],
)
def test_translations(flags, expected):
    values = flag_values(settings_of(SMALL + flags))
    assert {name: values[name] for name in expected} == expected
    assert main(["pretrain", *(SMALL + flags).split(), "--print-config"]) == 0


def test_every_idle_flag_changes_nothing_and_is_named_once(capsys):
    valued = (megatron.IDLE_WITH_A_VALUE + megatron.IDLE_WITH_VALUES).split()
    idle = " ".join([*map(flag_name, megatron.IDLE_SWITCHES.split()), *(f"{flag_name(name)} 1" for name in valued)])
    assert settings_of(SMALL + idle) == settings_of(SMALL)
    (note,) = capsys.readouterr().err.splitlines()
    assert flags_in(note) == flags_in(idle)
    assert not megatron.FLAGS.keys() & flags_by_name(PretrainSettings).keys()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--qk-layernorm", "--normalization RMSNorm"),
        ("--swiglu --openai-gelu", "no effect"),
        ("--position-embedding-type learned_absolute --rotary-percent 0.5", "contradicts"),
        ("--position-embedding-type learned_absolute --use-rotary-position-embeddings", "gives learned_absolute"),
        ("--arch llama --use-rope-scaling --rotary-seq-len-interpolation-factor 2", "another flag gives llama3"),
        ("--seq-length 8 --encoder-seq-length 16", "means --seq-length 16, but another flag gives 8"),
        ("--no-position-embedding", "needs --position-embedding-type rope"),
        ("--pp 2 --num-layers-per-virtual-pipeline-stage 3", "must divide the 4 layers"),
        ("--tie-embeddings-and-output-weights", "use --no-untie"),
        ("--num-atention-heads 4", "Did you mean --num-attention-heads?"),
        ("--hiddensize 4", "Did you mean --hidden-size?"),
    ],
)
def test_refusals(flags, words, capsys):
    assert words in refusal(SMALL + flags, capsys)


@pytest.mark.parametrize(
    "flag", ["--num-key-heads", "--decoder-num-layers", "--expert-ffn-hidden-size", "--add-bias-linear", "--max-lr"]
)
def test_no_suggestion_leads_to_another_model(flag, capsys):
    assert refusal(f"{SMALL} {flag} 2", capsys) == f"error: unknown flag {flag}."


@pytest.mark.parametrize(
    ("flags", "architecture"),
    [
        (LIKE_LLAMA + "--add-qkv-bias", "Qwen2ForCausalLM"),
        pytest.param("--position-embedding-type rope", "GPTNeoXForCausalLM", marks=pytest.mark.slow),
    ],
)
def test_a_described_model_trains_and_transformers_gives_its_loss(flags, architecture, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    tokens = [*range(1, 17), 0]  # Exactly one sample.
    data = write_pair(tmp_path / "data", [tokens])
    run = (
        f"{SMALL} {flags} --train-data-path {data} --valid-data-path {data} --eod-token 0 --global-batch-size 1 "
        f"--init-method-std 0.3 --save {tmp_path}/run --export-to {tmp_path}/hf --metrics-file {tmp_path}/metrics"
    )
    *_, evaluation = pretrain(run)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    ids = torch.tensor([tokens])
    assert type(model).__name__ == architecture
    assert model(ids, labels=ids).loss.item() == pytest.approx(evaluation["eval_loss"], rel=1e-5)
