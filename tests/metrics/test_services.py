"""Weights & Biases offline, and the hub against a stand-in on loopback, both through their real clients."""

import base64
import hashlib
import json
import os
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from megalm.checkpoint.hf.publish import check_publishing
from megalm.config.settings import ReportFlags
from megalm.errors import UserError
from megalm.metrics.reporter import Reporter, check_outputs
from support.finetuning import byte_tokenizer, write_rows

ROOT = Path(__file__).resolve().parents[2]
TINY = "--cpu --seq-length 16 --global-batch-size 2 --log-interval 1 --train-iters 4 --save run"


@pytest.fixture(autouse=True)
def private(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "HF_"))]:
        monkeypatch.delenv(name)
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "OMP_NUM_THREADS": "1"}
    variables |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": f"{ROOT}:{ROOT}/kernels"}
    folders = ("HF_HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
    for name, value in (variables | dict.fromkeys(folders, str(tmp_path / "home"))).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def train(task, flags):
    command = [sys.executable, "-m", "megalm", task, *TINY.split(), *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wandb_records(path):
    """The file is LevelDB's log: blocks of 32 KiB, with a header of 7 bytes on the file and on each fragment."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        whole, at = whole + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


@pytest.mark.slow
def test_a_resumed_run_continues_its_wandb_run(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_TAGS", "one,two")
    for _ in range(2):
        train(
            "pretrain",
            "--wandb-project p --wandb-exp-name n --wandb-entity e --wandb-save-dir w "
            "--exit-interval 2 --metrics-file m --eval-iters 1",
        )
    records = [record for path in sorted(tmp_path.glob("w/wandb/offline-*/*.wandb")) for record in wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len(runs) == 2 and runs[0].run_id == runs[1].run_id
    assert {(run.project, run.display_name, run.entity, *run.tags) for run in runs} == {("p", "n", "e", "one", "two")}
    assert {item.key: item.value_json for item in runs[0].config.update}["seq_length"] == "16"
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    lines = [json.loads(line) for line in (tmp_path / "m").read_text().splitlines()]
    steps, evaluation = lines[:4], lines[4]
    assert [(row["_step"], row["train/loss"]) for row in rows] == [(line["step"], line["loss"]) for line in steps]
    assert rows[-1]["eval/loss"] == evaluation["eval_loss"]


@pytest.mark.parametrize("broken", ["start", "log"])
def test_a_failing_logger_costs_only_a_warning(tmp_path, capsys, monkeypatch, broken):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_SILENT", "true")
    try:
        reporter = Reporter(ReportFlags(metrics_file="m", wandb_project="a/b" if broken == "start" else "p"), 0, 2)
        if broken == "log":
            wandb.finish()
        for step in (1, 2):
            reporter.evaluation({"step": step, "eval_loss": 1.0})
        reporter.close()
    finally:
        wandb.teardown()
    assert "warning: Weights & Biases failed" in "".join(capsys.readouterr())
    assert len((tmp_path / "m").read_text().splitlines()) == 2


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's protocol as an upload needs: weights go through Git LFS, the rest inside the commit."""

    def respond(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests += 1
        status, answer = (403, {"error": "no room"}) if hub.refusing else (200, self.answer(hub, body))
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = respond

    def answer(self, hub, body):
        if self.path.endswith("/repos/create"):
            hub.created = json.loads(body)
            return {"url": f"{hub.url}/me/{hub.created['name']}"}
        if "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = ["lfs" if path.endswith(".safetensors") else "regular" for path in paths]
            return {
                "files": [dict(path=p, uploadMode=m, shouldIgnore=False) for p, m in zip(paths, modes, strict=True)]
            }
        if self.path.endswith("/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/blob"}}}
            return {"objects": [blob | upload for blob in json.loads(body)["objects"]]}
        if self.path == "/blob":
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
        if self.path == "/api/models/me/tiny/commit/main":
            for kind, file in ((line["key"], line["value"]) for line in map(json.loads, body.splitlines()[1:])):
                hub.files.pop(file["path"], None)
                if kind != "deletedFile":
                    hub.files[file["path"]] = (
                        hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                    )
            return {"commitUrl": f"{hub.url}/me/tiny/commit/1", "commitOid": "1"}
        return [dict(type="file", path=path, size=1, oid="0") for path in hub.files] if "/tree/" in self.path else {}

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(private, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.requests, server.refusing = f"http://127.0.0.1:{server.server_port}", 0, False
        server.blobs, server.files = {}, {"model-00001-of-00002.safetensors": b"old", "notes.md": b"theirs"}
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_only_a_finished_model_is_pushed_and_a_failure_loses_nothing(hub, tmp_path):
    byte_tokenizer(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "the", "completion": " of"}] * 8)
    flags = (
        "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --tokenizer-model . --train-data rows.jsonl "
        "--export-to hf --push-to-hub tiny --exit-interval 2"
    )
    assert "stopped at step 2" in train("sft", flags) and hub.requests == 0
    hub.refusing = True
    assert "warning: could not upload" in train("sft", flags)
    exported = {path.name: path.read_bytes() for path in (tmp_path / "hf").iterdir()}
    hub.refusing = False
    assert f"uploaded hf to {hub.url}/me/tiny" in train("sft", flags)
    assert "model.safetensors" in exported and hub.files == exported | {"notes.md": b"theirs"}
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    hub.requests = 0
    assert "finished" in train("sft", flags) and hub.requests == 0


def test_flags_that_could_do_nothing_are_refused():
    with pytest.raises(UserError, match="need a project"):
        check_outputs(ReportFlags(wandb_exp_name="n"))
    with pytest.raises(UserError, match="not a repository's name"):
        check_publishing(ReportFlags(push_to_hub="a/b/c"), exports=True)
    with pytest.raises(UserError, match="needs --push-to-hub"):
        check_publishing(ReportFlags(hub_public=True), exports=True)
