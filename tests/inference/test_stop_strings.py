"""Stop strings against a plain search of every prefix's text, with tokenizers that split characters."""

from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from megalm.inference.config import SamplingParams
from megalm.inference.decoder import Decoder
from megalm.inference.generate import generate
from megalm.inference.stop_strings import StopStrings
from megalm.tokenizer.backends import JsonTokenizer
from support.cuda_graphs import NoHostReads, as_on_a_gpu
from support.generation import random_prompts
from support.training import build_model, run_of

PIECES = ["a", "b", " ", "ab", " a", "\n", "é", "世", "😀"]


def byte_level():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    texts = ["".join(np.random.default_rng(seed).choice(PIECES, 30)) for seed in range(20)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        texts, tokenizers.trainers.BpeTrainer(vocab_size=275, initial_alphabet=alphabet, show_progress=False)
    )
    return JsonTokenizer(backend, {})


def byte_fallback():
    """As Llama 2's: a leading space is dropped, and one incomplete character garbles the whole run of bytes."""
    words = ["a", "b", "▁", "ab", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("a", "b"), ("▁", "a")]
    backend = tokenizers.Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, merges, byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    return JsonTokenizer(backend, {})


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_a_string_is_found_at_its_token_and_never_streamed(make):
    tokenizer, rng, inside = make(), np.random.default_rng(0), 0
    prompt = np.array(tokenizer.encode_batch(["b a"])[0])
    for _ in range(150):
        text = "".join(rng.choice(PIECES, 20))
        strings = ["".join(rng.choice(PIECES, rng.integers(1, 4))) for _ in range(2)]
        stops, tokens = StopStrings(strings, tokenizer, ()), np.array(tokenizer.encode_batch([text])[0])
        texts = [tokenizer.decode([*prompt, *tokens[:n]]).removeprefix("b a") for n in range(len(tokens) + 1)]
        count = next((n for n, each in enumerate(texts) if any(string in each for string in strings)), None)
        kept, answer, found = stops.cut(prompt, tokens)
        if count is None:
            assert (len(kept), answer, found) == (len(tokens), text, None)
        else:
            assert len(kept) == count and text.startswith(answer + found)
            assert len(answer) == min(texts[count].find(string) for string in strings if string in texts[count])
            inside += texts[count] != answer + found
        steps = int(rng.integers(1, 9))
        looks = range(steps, len(tokens) + 1, steps)
        seen = next((n for n in looks if stops.reached(prompt, tokens[:n], steps)), None)
        assert seen == next((n for n in looks if count and n >= count), None), (text, strings)
        assert all(answer.startswith(stops.settled(prompt, tokens[:n])) for n in range(len(tokens) + 1))
        assert found or stops.settled(prompt, tokens).startswith(text[:-6])
    assert inside  # Some strings ended inside a token.


def test_a_gpu_ends_the_same_completions_and_reads_nothing_in_a_step(monkeypatch):
    sizes = "--num-layers 1 --hidden-size 32 --num-attention-heads 4 --seq-length 64 --init-method-std 0.3"
    model = build_model(run_of(f"--arch llama {sizes} --vocab-size 211"))
    words = {"abc"[n % 3] + "abc"[n // 3 % 3] + "." * (n // 9): n for n in range(211)}
    backend = tokenizers.Tokenizer(models.WordLevel(words))
    backend.decoder = decoders.Fuse()
    stops = StopStrings([".ab", ".c"], JsonTokenizer(backend, {}), ())
    prompts, sampling = random_prompts()[:4], SamplingParams(24, seed=1, num_samples=2)

    def results(completions):
        cuts = (stops.cut(prompts[place // 2], tokens) for place, (tokens, _) in enumerate(completions))
        return [(tokens.tolist(), text, string) for tokens, text, string in cuts]

    expected = results(generate(model, prompts, range(4), sampling))
    on_cpu = generate(model, prompts, range(4), replace(sampling, batch_size=3), stops.reached)
    assert [tokens.tolist() for tokens, _ in on_cpu] == [tokens for tokens, _, _ in expected]

    def without_reads(decoder, shape, step=Decoder.step):
        with NoHostReads():
            step(decoder, shape)

    with as_on_a_gpu(model, fewest_rows=2) as replays:
        graphed = generate(model, prompts, range(4), replace(sampling, batch_size=3), stops.reached)
        model.cuda_graphs = False  # A graph's first two runs are checked on the host.
        monkeypatch.setattr(Decoder, "step", without_reads)
        assert results(generate(model, prompts, range(4), sampling, stops.reached)) == results(graphed) == expected
    late = [len(ours.tokens) - len(exact.tokens) for ours, exact in zip(graphed, on_cpu, strict=True)]
    assert replays and 0 < max(late) < 3 and min(late) >= 0
