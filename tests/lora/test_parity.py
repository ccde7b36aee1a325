"""LoRA follows PEFT in loss, gradients and weights over three steps, on every layout."""

import functools

import pytest

from support.lora import lora_steps, peft_model, peft_steps
from support.models import FAMILIES
from support.training import assert_same, random_examples

pytestmark = pytest.mark.peers
CLIP = 0.25
TOKENS = [3, 70, 130, 210]
ATTENTION = dict(target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
TIED = dict(tie_word_embeddings=True, num_hidden_layers=4, attention_bias=True, mlp_bias=True)
VARIANTS = {
    **{family: (family, {}, {}) for family in (*FAMILIES, "gemma3", "olmo2", "phi3")},
    "q-and-v": ("llama", {}, dict(target_modules=["q_proj", "v_proj"], use_rslora=True)),
    "k-and-up": ("llama", {}, dict(target_modules=r".*\.(k|up)_proj", lora_alpha=3)),
    "one-kv": ("llama", dict(num_key_value_heads=1), {}),
    "tied": ("llama", TIED, {}),
    "tied-rows": ("llama", TIED, dict(trainable_token_indices=TOKENS)),
    "untied-rows": ("llama", {}, dict(trainable_token_indices=dict(embed_tokens=TOKENS[:2], lm_head=TOKENS[:2]))),
    "mixtral": ("mixtral", {}, ATTENTION),
}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    @functools.cache
    def reference(variant):
        folder, (family, changes, lora) = tmp_path_factory.mktemp(variant), VARIANTS[variant]
        examples = random_examples(24, masks=True)
        return folder, examples, peft_steps(peft_model(family, folder, changes, **lora), examples, clip=CLIP)

    def compare(variant, flags, **options):
        folder, examples, expected = reference(variant)
        flags = f"--init-from {folder}/adapter --clip-grad {CLIP} {flags}"
        flags += " --moe-router-load-balancing-type none" if variant == "mixtral" else ""
        assert_same(lora_steps(flags, examples, **options), expected)

    return compare


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_process(check, variant):
    check(variant, "")


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("gpt2", "--tp 2 --micro-batch-size 2"),
        ("neox", "--tp 4 --sequence-parallel --checkpoint-activations"),
        ("one-kv", "--tp 2 --sequence-parallel --tp-comm-chunks 3 --mlp-tiles 2"),
        ("q-and-v", "--tp 2 --sequence-parallel --tp-comm-chunks 2 --recompute-granularity selective"),
        ("k-and-up", "--tp 4 --tp-comm-chunks 2"),
        ("phi3", "--tp 4 --sequence-parallel"),
        ("llama", "--cp 2 --dp 2 --zero-stage 0"),
        ("tied", "--pp 3 --pipeline-layers 0 4 0 --micro-batch-size 2"),
        ("tied-rows", "--tp 2 --pp 2 --dp 2 --sequence-parallel --pipeline-schedule zero-bubble --micro-batch-size 1"),
        ("tied-rows", "--pp 2 --pipeline-schedule interleaved --micro-batch-size 2"),
        ("untied-rows", "--tp 2 --logit-block-size 7"),
        ("mixtral", "--tp 2 --dp 2 --ep 4 --sequence-parallel"),
    ],
)
def test_layouts(check, variant, flags):
    check(variant, flags)


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("llama", "--zero-stage 2 --dp 2 --offload-optimizer"),
        ("tied-rows", "--zero-stage 3 --dp 2 --offload-parameters --checkpoint-activations"),
        ("llama", "--zero-stage 3 --dp 4 --zero-group-size 2 --micro-batch-size 1"),
        ("tied-rows", "--deepspeed --zero-stage 1 --pp 2 --dp 2"),
        ("q-and-v", "--zero-stage 3 --tp 2 --pp 2 --dp 2 --sequence-parallel --micro-batch-size 2"),
    ],
)
def test_deepspeed(check, variant, flags):
    pytest.importorskip("deepspeed")
    check(variant, flags)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_compiled(check):
    check("q-and-v", "--compile --tp 2 --sequence-parallel --checkpoint-activations", timeout=800)
