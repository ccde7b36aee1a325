import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from megalm.checkpoint import tensor_files as files
from megalm.checkpoint.load import open_model
from megalm.distributed.sharding import TensorShard
from megalm.errors import UserError
from support.checkpoints import holds, rank_shards, window
from support.huggingface import MODELS, our_tensors, their_model


def saved(folder, arch="qwen2", edit=lambda tensors: tensors):
    model = their_model(arch)
    model.save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(edit(tensors), folder / "model.safetensors")
    return model


@pytest.mark.parametrize("arch", MODELS)
def test_every_rank_reads_its_slices_of_every_family(tmp_path, arch):
    model = their_model(arch)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    source, expected = open_model(str(tmp_path)), our_tensors(model)
    assert (source.config.arch, source.state) == (arch, None)
    assert {name for _, name in expected} == set(source.weights)
    for rank in range(12):
        shards = rank_shards(source.config, 4, 3, rank, kinds=["weight"])
        source.read_into(shards)
        assert all(torch.equal(shard.view, window(expected, shard)) for shard in shards)


def test_only_the_slice_is_read_and_it_is_cast(tmp_path, monkeypatch):
    expected = our_tensors(saved(tmp_path))["weight", "embedding.weight"]
    source, spans, read = open_model(str(tmp_path)), [], files.File.read
    monkeypatch.setattr(files.File, "read", lambda file, a, b: (spans.append(b - a), read(file, a, b))[1])
    view = torch.nn.Parameter(torch.zeros(32, 5, dtype=torch.bfloat16)).T
    source.read_into([TensorShard("weight", "embedding.weight", (131, 32), (60, 0), view, True)])
    assert spans == [5 * 32 * 4]
    assert torch.equal(view, expected[60:65].bfloat16())
    with pytest.raises(UserError, match=r"needs embedding\.weight as \[140, 32\].*has it as \[131, 32\]"):
        source.read_into([TensorShard("weight", "embedding.weight", (140, 32), (0, 0), view, True)])


@pytest.mark.parametrize(("shards", "zipped"), [(1, True), (1, False), (2, True)])
@pytest.mark.parametrize("arch", ["gpt2", "neox"])
def test_pytorch_model_bin(tmp_path, arch, shards, zipped):
    model = saved(tmp_path, arch)
    identity = open_model(str(tmp_path)).identity
    (tmp_path / "model.safetensors").unlink()
    names = ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-0000{i}-of-00002.bin" for i in (1, 2)]
    places = {key: names[number % shards] for number, key in enumerate(model.state_dict())}
    for name in names:
        part = {key: tensor for key, tensor in model.state_dict().items() if places[key] == name}
        torch.save(part, tmp_path / name, _use_new_zipfile_serialization=zipped)
    if shards > 1:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    source = open_model(str(tmp_path))
    assert holds(source, our_tensors(model))
    assert source.identity == identity


def test_no_code_runs_from_a_file(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    saved(tmp_path)
    torch.save({"a": Marker()}, tmp_path / "pytorch_model.bin")
    torch.save({"state": Marker()}, tmp_path / "optimizer.pt")
    with pytest.raises(UserError, match=r"never runs code.*Drop --init-optimizer"):
        _ = open_model(str(tmp_path)).optimizer_step
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match="never runs code"):
        open_model(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "edit",
    [
        lambda all: {key.removeprefix("transformer."): value for key, value in all.items()},
        lambda all: {f"_orig_mod.{key}": value for key, value in all.items()},
        lambda all: all | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool)},
        lambda all: all | {"lm_head.weight": all["transformer.wte.weight"].clone()},
        lambda all: {key.replace("transformer.wte", "lm_head"): value for key, value in all.items()},
    ],
    ids=["bare body", "compiled", "old mask", "tied twice", "tied under the head's name"],
)
def test_files_as_people_save_them(tmp_path, edit):
    model = saved(tmp_path, "gpt2", edit)
    assert holds(open_model(str(tmp_path)), our_tensors(model))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model.norm.weight": None}, r"missing: model\.norm\.weight"),
        ({"score.weight": torch.zeros(1, 32)}, r"unused: score\.weight"),
        ({"model.norm.weight": torch.zeros(31)}, r"\[31\] in place of \[32\]"),
        ({"model.norm.weight": torch.zeros(32, dtype=torch.int8)}, "not quantized"),
        ({"lm_head.weight": torch.zeros(131, 32)}, "tie_word_embeddings"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_on_opening(tmp_path, change, words):
    saved(tmp_path, edit=lambda all: {key: value for key, value in (all | change).items() if value is not None})
    with pytest.raises(UserError, match=words):
        open_model(str(tmp_path))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("keep", [0, 100, -10, "pointer"])
def test_a_broken_download(tmp_path, name, keep):
    torch.save(saved(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    data = b"version https://git-lfs\n" if keep == "pointer" else (tmp_path / name).read_bytes()[:keep]
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=name):
        open_model(str(tmp_path))


def test_tensors_are_found_among_those_of_any_dtype(tmp_path):
    readable = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
    others = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float8_e4m3fn, torch.float8_e5m2]
    tensors = {str(dtype): torch.rand(3, 5).to(dtype) for dtype in readable + others}
    save_file(tensors | {"scalar": torch.tensor(-1e4), "empty": torch.zeros(0, 3)}, tmp_path / "model.safetensors")
    found = files.open_safetensors(tmp_path / "model.safetensors")
    assert found.keys() == {*tensors, "scalar", "empty"}
    for name in map(str, readable):
        assert torch.equal(found[name].rows(0, 3), tensors[name])


def test_opening_a_bf16_model_needs_no_torch(tmp_path):
    saved(tmp_path, edit=lambda all: {key: tensor.bfloat16() for key, tensor in all.items()})
    code = (
        "import sys; sys.modules['torch'] = None; from megalm.checkpoint.load import open_model; "
        "source = open_model(sys.argv[1]); print(source.dtype, source.identity)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path], env=environment, text=True)
    assert printed.split() == ["bfloat16", open_model(str(tmp_path)).identity]


def test_the_architecture_alone(tmp_path):
    their_model("llama").config.save_pretrained(tmp_path)
    (tmp_path / "small.json").write_bytes(b"\xef\xbb\xbf" + (tmp_path / "config.json").read_bytes())
    for name in (tmp_path, tmp_path / "config.json", tmp_path / "small.json"):
        assert open_model(str(name), weights=False).config.kv_channels == 6
    with pytest.raises(UserError, match="Use --model-config"):
        open_model(str(tmp_path))


def test_identity_is_by_content(tmp_path):
    saved(tmp_path / "a")
    saved(tmp_path / "b", edit=lambda all: all | {"model.norm.weight": all["model.norm.weight"] + 1e-3})
    shutil.copytree(tmp_path / "a", tmp_path / "c")
    a, b, c = (open_model(str(tmp_path / name)).identity for name in "abc")
    assert a == c != b


def stepped(model, parameters):
    optimizer = torch.optim.AdamW(parameters, lr=0)
    for _ in range(3):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("keyed", [True, False], ids=["keyed by name", "with param_names"])
@pytest.mark.parametrize("arch", ["gpt2", "neox", "llama"])
def test_another_trainer_s_adam_state(tmp_path, arch, keyed):
    model = saved(tmp_path, arch)
    optimizer = stepped(model, model.named_parameters())
    by_name = {"state": {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}}
    torch.save(by_name if keyed else optimizer.state_dict(), tmp_path / "optimizer.pt")
    source = open_model(str(tmp_path))
    assert source.optimizer_step == 3
    for kind in ("exp_avg", "exp_avg_sq"):
        moments = our_tensors(model, lambda parameter, kind=kind: optimizer.state[parameter][kind])
        assert holds(source, {(kind, name): tensor for (_, name), tensor in moments.items()})


@pytest.mark.parametrize("words", ["no optimizer.pt", "keyed by position", "missing", "not the state of an Adam"])
def test_adam_state_that_cannot_be_matched(tmp_path, words):
    model = saved(tmp_path)
    states = {
        "keyed by position": stepped(model, model.parameters()).state_dict(),
        "missing": stepped(model, list(model.named_parameters())[:-1]).state_dict(),
        "not the state of an Adam": {"state": {"model.norm.weight": {"momentum_buffer": torch.zeros(32)}}},
    }
    if words in states:
        torch.save(states[words], tmp_path / "optimizer.pt")
    source = open_model(str(tmp_path))
    with pytest.raises(UserError, match=f"{words}.*Drop --init-optimizer"):
        _ = source.optimizer_step
    assert holds(source, our_tensors(model))
