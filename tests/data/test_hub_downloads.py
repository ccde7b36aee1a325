"""Downloads and caches, with the real client in a new process and a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from megalm.compat import run as compat
from megalm.config.settings import TokenizerFlags
from megalm.errors import UserError
from megalm.hub import resolve_folder
from megalm.tokenizer.load import load_tokenizer
from support.compat import program
from support.finetuning import byte_tokenizer

COMMIT = "a" * 40
TEMPLATE = "{{ messages[0].content }}"
OPEN = """
from megalm.errors import UserError
from megalm.tokenizer.load import TokenizerFlags, load_tokenizer
try:
    print(load_tokenizer(TokenizerFlags(tokenizer_model="owner/model")).config.get("chat_template"))
except UserError as error:
    print("refused:", error)
"""


def repository():
    files = byte_tokenizer(chat_template=TEMPLATE).files()
    return files | {"config.json": b'{"model_type": "llama"}', "vocab.json": b"{}", "special_tokens_map.json": b"{}"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files = self.server.files
        path = self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        status = 403 if name in self.server.failing else 200
        if "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": "b" * 40} for name in files]
            content = json.dumps(listing).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            content = json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            content = files[name]
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(name.encode() + content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = repository()
        server.failing = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def open_tokenizer(hub, home, offline=False, **variables):
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment |= {"HOME": str(home), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
    environment |= {"HF_HUB_OFFLINE": str(int(offline)), "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run([sys.executable, "-c", OPEN], env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("client", ["installed", pytest.param("0.36", marks=pytest.mark.slow)])
def test_a_failed_download_never_opens_a_tokenizer_without_its_settings(hub, tmp_path, request, client):
    variables = request.getfixturevalue("transformers_4") if client == "0.36" else {}
    hub.failing = {"tokenizer_config.json"}
    assert "could not be fetched" in open_tokenizer(hub, tmp_path, **variables)
    assert open_tokenizer(hub, tmp_path, offline=True, **variables).startswith("refused:")
    hub.failing = set()
    assert open_tokenizer(hub, tmp_path, **variables) == TEMPLATE


def test_offline_a_cache_needs_only_the_files_that_decide_the_tokenizer(hub, tmp_path):
    assert open_tokenizer(hub, tmp_path) == TEMPLATE
    (snapshot,) = tmp_path.glob(f".cache/huggingface/hub/*/snapshots/{COMMIT}")
    for name in "vocab.json", "special_tokens_map.json":
        (snapshot / name).unlink()
    assert open_tokenizer(hub, tmp_path, offline=True) == TEMPLATE
    (snapshot / "tokenizer_config.json").unlink()
    assert "missing (tokenizer_config.json)" in open_tokenizer(hub, tmp_path, offline=True)


def fill_cache(cache):
    snapshot = cache / "models--owner--model" / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    for name, content in repository().items():
        (snapshot / name).write_bytes(content)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(COMMIT)
    return snapshot


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "default"))
    monkeypatch.setenv("TRANSFORMERS_CACHE", str(tmp_path / "variable"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("place", ["variable", "default"])
def test_transformers_cache_is_searched_beside_the_default_cache(offline, tmp_path, place):
    with pytest.raises(UserError, match="could not be fetched"):
        resolve_folder("owner/model", ["config.json"])
    fill_cache(tmp_path / place)
    assert load_tokenizer(TokenizerFlags(tokenizer_model="owner/model")).config["chat_template"] == TEMPLATE


@pytest.mark.parametrize("place", ["flag", "variable"])
def test_cache_dir_holds_while_the_command_is_translated_and_while_it_runs(offline, tmp_path, monkeypatch, place):
    snapshot = fill_cache(tmp_path / place)
    (tmp_path / "train.txt").write_text("the of and " * 100)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "tokens"))
    found = []
    dispatch = compat.cli.dispatch

    def look_instead_of_training(words):
        if words[0] != "pretrain":
            return dispatch(words)
        found.append(resolve_folder("owner/model", ["config.json"]))
        return 0

    monkeypatch.setattr(compat.cli, "dispatch", look_instead_of_training)
    words = "--model_type gpt2 --tokenizer_name owner/model --train_file train.txt --do_train --max_steps 1 "
    words += "--block_size 8 --output_dir out --cache_dir flag --preprocessing_num_workers 1"
    assert compat.main(program("run_clm"), words.split()) == 0
    assert found == [snapshot] and "MEGALM_MODEL_CACHE" not in os.environ
