"""Runs `generate` on real ranks, and transformers' beside it."""

from itertools import product

import numpy as np
import tokenizers
import torch
import transformers

from megalm.inference.generate import generate
from support.models import tiny_model
from support.training import build_model, on_ranks, run_of

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + '<end>' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def byte_model(folder):
    """A model over bytes, whose tokenizer adds a BOS token: its folder, and transformers' model and tokenizer."""
    words = ["<s>", "</s>", "<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(words[:3])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return folder, tiny_model("gpt2", folder, vocab_size=len(words)), tokenizer


def random_prompts(lengths=(5, 1, 17, 9, 3, 12, 9), vocab=211):
    rng = np.random.default_rng(0)
    return [rng.integers(0, vocab, length) for length in lengths]


def _generated(run, prompts, samplings):
    model = build_model(run)
    dp = model.mesh.dp
    # The first of several replicas gets nothing at all.
    rows = [row for row in range(len(prompts)) if dp.rank == dp.size - 1 - row % max(1, dp.size - 1)]
    return rows, [generate(model, [prompts[row] for row in rows], rows, sampling) for sampling in samplings]


def generated(flags, prompts, *samplings, **options):
    """For each way of sampling, every prompt's completions. The ranks of a replica must agree on them."""
    found = [{} for _ in samplings]
    for rows, results in on_ranks(run_of(flags), _generated, prompts, samplings, **options):
        for by_place, completions, sampling in zip(found, results, samplings, strict=True):
            for place, completion in zip(product(rows, range(sampling.num_samples)), completions, strict=True):
                np.testing.assert_equal(tuple(by_place.setdefault(place, completion)), tuple(completion))
    return [[by_place[place] for place in sorted(by_place)] for by_place in found]


def their_greedy(model, prompt, count, stops=None):
    tokens = torch.as_tensor(prompt)[None]
    model.generation_config.eos_token_id = stops and list(stops)
    whole = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False, pad_token_id=0
    )
    return whole[0, len(prompt) :].tolist()


@torch.no_grad()
def their_log_probs(model, prompt, tokens, temperature):
    logits = model(torch.from_numpy(np.concatenate([prompt, tokens]))[None]).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(1)[range(len(tokens)), tokens.tolist()].numpy()
