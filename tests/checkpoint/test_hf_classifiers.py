import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from megalm.checkpoint.hf.export import export
from megalm.checkpoint.load import open_model
from megalm.checkpoint.source import StoredShard, StoredTensor
from megalm.checkpoint.tensor_files import header, open_safetensors
from megalm.errors import UserError
from megalm.inference.forward import score_texts
from megalm.models.hf_config import from_hf
from support.models import FAMILIES, tiny_model
from support.preferences import classifier_run, tiny_folder
from support.training import build_model, on_ranks

CLASSIFIER = "AutoModelForSequenceClassification"
TEXTS = [np.arange(5, 5 + length) for length in (9, 1, 20)]


def scores_in(run):
    return score_texts(build_model(run), TEXTS, 16)


def ours(folder):
    run = classifier_run(f"--init-from {folder}")
    return on_ranks(run, scores_in)[0]


@pytest.mark.parametrize(("family", "labels"), list(zip(FAMILIES, (1, 2, 3, 1, 2, 3), strict=True)))
def test_scores_survive_both_directions(tmp_path, family, labels):
    model = tiny_model(family, tmp_path / "in", CLASSIFIER, num_labels=labels, pad_token_id=3)
    expected = torch.cat([model(torch.from_numpy(text)[None]).logits for text in TEXTS]).detach()
    source = open_model(str(tmp_path / "in"))
    source.config = replace(source.config, score_offset=0.25, label_names=("a", "b", "c")[:labels])
    export(source, tmp_path / "out")

    again, found = getattr(transformers, CLASSIFIER).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(found.values()) and type(again).__name__ == again.config.architectures[0]
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, TEXTS)), True, again.config.pad_token_id)
    torch.testing.assert_close(again(padded, attention_mask=padded != 3).logits, expected)
    assert open_model(str(tmp_path / "out")).config == source.config
    np.testing.assert_allclose(ours(tmp_path / "out"), expected - 0.25, atol=1e-5)


def test_a_bias_is_folded_into_the_offset(tmp_path):
    tiny_model("llama", tmp_path / "in", CLASSIFIER, num_labels=1)
    (tmp_path / "bias").write_bytes(header({"bias": ("float32", (1,))})[0] + np.float32(2).tobytes())
    source, bias = open_model(str(tmp_path / "in")), open_safetensors(tmp_path / "bias")["bias"]
    source.config = replace(source.config, score_bias=True, score_offset=0.5)
    source.weights = {**source.weights, "score.bias": StoredTensor((1,), [StoredShard(bias, (0,), (1,))])}
    export(source, tmp_path / "out")
    np.testing.assert_allclose(ours(tmp_path / "out"), ours(tmp_path / "in") + 2 - 0.5, atol=1e-6)


@pytest.mark.parametrize("entry", [{"score_offset": "1"}, {"id2label": {"1": "a"}}, {"num_labels": -1}])
def test_a_bad_head_is_named(entry):
    with pytest.raises(UserError, match=json.dumps(*entry)):
        from_hf({"model_type": "llama", "architectures": ["LlamaForSequenceClassification"], **entry})


def test_the_end_token_never_pads_a_reward_model(tmp_path):
    tiny_folder(tmp_path / "in", labels=1)  # Its tokenizer has no other special token.
    export(open_model(str(tmp_path / "in")), tmp_path / "out")
    assert open_model(str(tmp_path / "out")).config.pad_token_id == 319
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").pad_token is None
