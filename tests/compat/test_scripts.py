"""The published scripts run to a saved model, from copies with another program, site and size."""

import json
import re
import runpy
import shutil
import socket
import threading
from http.server import ThreadingHTTPServer

import numpy as np
import pytest
import transformers

from support.finetuning import WORDS, byte_tokenizer, write_rows
from support.models import tiny_model
from support.slurm import ROOT, cluster, until  # noqa: F401
from support.training import metrics_in

pytestmark = [pytest.mark.slurm, pytest.mark.shared]
SITE = r"(?m)^(#SBATCH --(partition|qos|account|hint|mail-type)|source |conda ).*\n"
ACCELERATE = """compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config: {{zero_stage: 2, offload_optimizer_device: none, offload_param_device: none, zero3_init_flag: false}}
mixed_precision: bf16
num_machines: 1
num_processes: 1
main_process_port: {port}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Site:
    def __init__(self, slurm, shared, folder):
        self.slurm, self.shared, self.folder = slurm, shared, folder
        own = ("six_ALL_CCFRSCRATCH", "six_ALL_CCFRWORK", "SCRATCH", "ALL_CCFRSCRATCH")
        caches = ("XDG_CACHE_HOME", "HF_HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
        self.variables = dict.fromkeys(own, str(folder)) | dict.fromkeys(caches, str(folder / "cache"))
        self.variables |= dict(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")

    def copy(self, name, changes):
        text = re.sub(SITE, "", (self.shared / "launch-scripts" / name).read_text())
        for old, new in changes.items():
            text, count = re.subn(old, str(new), text)
            assert count, old
        (self.folder / name).write_text(text)
        return name

    def submit(self, *words, **variables):
        return self.slurm.sbatch(*words, cwd=self.folder, **self.variables | variables)

    def log(self):
        return "".join(path.read_text() for path in sorted(self.folder.rglob("*.out")) if path.name != "log.out")

    def finish(self, job):
        ended = self.slurm.wait(job, 280)
        assert ended["JobState"] == "COMPLETED" and "error:" not in self.log(), self.log()
        return ended

    def model(self, family):
        tiny_model(family, self.folder / "base", vocab_size=320, num_hidden_layers=1, eos_token_id=0)
        return byte_tokenizer(self.folder / "base")

    def make(self, *folders):
        for name in folders:
            (self.folder / name).mkdir(parents=True, exist_ok=True)


@pytest.fixture
def site(shared, cluster, tmp_path):  # noqa: F811
    for package in ("deepspeed", "wandb"):
        if not shutil.which(package, path=cluster.environment["PATH"]):
            pytest.skip(f"{package} is not installed")
    return Site(cluster, shared, tmp_path)


def loaded(folder, auto="AutoModelForCausalLM"):
    model, report = getattr(transformers, auto).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and all(weight.isfinite().all() for weight in model.parameters())
    return model.config


def steps_in(folder):
    return [record["step"] for record in metrics_in(folder / "metrics.jsonl") if "loss" in record]


def test_prefix_lm(site):
    run, data = "checkpoints/tr6b-350M-prefix-lm", site.shared / "data/openwebtext"
    site.make("logs", f"{run}/logs", f"{run}/code/Megatron-DeepSpeed")
    values = dict(VOCAB_FILE=data / "vocab.json", MERGE_FILE=data / "merges.txt", DATA_PATH=data / "owt_text_document")
    values |= dict(MASTER_PORT=free_port(), GPUS_PER_NODE=1, NNODES=2, TP_SIZE=1, MICRO_BATCH_SIZE=1, TRAIN_ITER=16)
    values |= dict(GLOBAL_BATCH_SIZE=4, NLAYERS=1, NHIDDEN=16, NHEADS=2, FFN_HIDDEN_SIZE=16, SEQ_LEN=16)
    changes = {f"(?m)^{name}=.*": f"{name}={value}" for name, value in values.items()}
    changes |= {"`pwd`/pretrain_prefix_lm.py": "-m megalm.compat.prefix_lm", "--nodes=4": "--nodes=2"}
    changes |= {"32 32 2_000_000": "2 2 4", "--eval-iters 100": "--eval-iters 1", "183_105": 4}
    assert site.finish(site.submit(site.copy("prefix-lm-350M.slurm", changes)))["NumNodes"] == "2"
    assert loaded(site.folder / run / "checkpoints/huggingface").vocab_size == 5000
    assert "DP 2 = 2 ranks on CPU, fp16" in site.log() and "saved step 5" in site.log()
    assert "overrules --loss-scale 12" in site.log()


def test_run_clm(site):
    data = site.shared / "data"
    site.make("tokenizer")
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(data / "openwebtext" / name, site.folder / "tokenizer")
    launcher = f"deepspeed --num_accelerators 2 --master_port {free_port()} --module megalm.compat.run_clm"
    changes = {r"deepspeed \S+/run_clm.py": launcher, r"\S+/ds_zero2.json": data / "deepspeed/ds_zero2.json"}
    changes |= {"DATASET=openwebtext": f"DATASET={data}/openwebtext/owt.jsonl.gz", "name gpt2": "name tokenizer"}
    changes |= {"N_LAYER=3": "N_LAYER=1", "=128": "=16", "size 1024": "size 16", "15000": 24, "steps 16": "steps 1"}
    changes |= {"--do_eval": "--do_eval --max_val_samples 8", "gpu:8": "gpu:2"}
    out = site.folder / "experiments/gpt2_repro/1-16-16"
    (out / "checkpoints").mkdir(parents=True)
    site.finish(site.submit(site.copy("gpt2_repro_initial.slurm", changes)))
    assert loaded(out).n_inner == 16 and "eval_loss" in metrics_in(out / "metrics.jsonl")[-1]
    assert site.log().count("tokenizing ") == site.log().count("change nothing here") == 1
    assert [path.name for path in out.glob("earlier-*/*")] == ["checkpoints"]
    assert "DP 2 = 2 ranks on CPU, fp16, ZeRO-2" in site.log() and list(site.folder.glob("tensorboard/*/*/events*"))


def test_prolong(site):
    site.make("slurm")
    tiny_model("llama", site.folder / "base", vocab_size=5000, num_hidden_layers=1)
    byte_tokenizer(site.folder / "base")
    mds = site.shared / "data/mds"
    changes = {"training.train_language_model": "megalm.compat.prolong", "path/to/final/64K/checkpoint": "base"}
    changes |= {"# !!!! Load.*": f"export PATH={site.slurm.environment['PATH']}", "tokens 524288": "tokens 64"}
    changes |= {r"(?s)domains=\(.*?\)": "domains=(web-2048@0.6 web-512@0.4)", "parallel_size 8": "parallel_size 2"}
    script = site.copy("train_512K.sh", changes)
    site.finish(site.submit(script, MODEL="base", DATASET=str(mds), BSZ="4", STEPS="3", NUM_GPUS="2"))
    (out,) = site.folder.glob("checkpoints/lcft_*")
    assert loaded(out).rope_parameters["rope_theta"] == 128_000_000 and steps_in(out) == [1, 2, 3]
    assert "CP 2 x DP 1 = 2 ranks on CPU, bf16, Ulysses, ZeRO-3" in site.log() and "batch: 2 samples" in site.log()
    assert list(out.glob("wandb/offline-*/*.wandb"))


def qurater_script(site):
    site.model("llama")
    site.make("judgments", "tests")
    names = ("writing_style", "required_expertise", "facts_and_trivia", "educational_value")
    judged = {f"{name}_average": [[-100, 0.9], [0.1, -100]] for name in names}
    rows = [{"texts": [WORDS[n % 7], WORDS[7 + n % 8]], **judged} for n in range(20)]
    for name in ("judgments/train", "tests/books", "tests/web"):
        write_rows(site.folder / f"{name}-00000-of-00001.jsonl", rows)
    changes = {"training.train_preference_model": "megalm.compat.qurater"}
    changes |= {r"princeton\S+Judgments-Test": "tests", r"princeton\S+Judgments": "judgments"}
    return site.copy("TrainQuRater.sh", changes | {":56321": f":{free_port()}"})


def test_qurater_shards_inside_each_of_two_nodes(site):
    job = site.submit("--nodes", 2, qurater_script(site), MODEL="base", BSZ="8", SEQ="1", SAVE="2", NUM_GPUS="2")
    assert site.finish(job)["NumNodes"] == "2"
    (out,) = site.folder.glob("checkpoints-preferences/*")
    assert "DP 4 = 4 ranks on CPU, bf16, ZeRO-2 in groups of 2" in site.log() and steps_in(out) == [1, 2, 3, 4]
    assert loaded(out, "AutoModelForSequenceClassification").num_labels == 4


def test_qurater(site):
    sizes = dict(MODEL="base", BSZ="8", SEQ="4", SAVE="2", NUM_GPUS="1")
    done = site.slurm.run("bash", qurater_script(site), cwd=site.folder, **site.variables | sizes)
    (out,) = site.folder.glob("checkpoints-preferences/*")
    assert "best: step" in done.stdout and steps_in(out) == [1, 2, 3, 4], done.stdout
    assert loaded(out, "AutoModelForSequenceClassification").num_labels == 4
    assert {"eval_accuracy/books", "eval_accuracy/validation"} <= metrics_in(out / "metrics.jsonl")[-1].keys()


@pytest.fixture
def hub(site):
    """The stand-in for the hub, under any repository's name."""

    class AnyName(runpy.run_path(str(ROOT / "tests/metrics/test_services.py"))["Hub"]):
        def answer(self, hub, body):
            if commit := re.fullmatch("/api/models/me/(.*)/commit/main", self.path):
                hub.commits.append(commit[1])
                self.path = "/api/models/me/tiny/commit/main"
            return super().answer(hub, body)

    with ThreadingHTTPServer(("127.0.0.1", 0), AnyName) as server:
        vars(server).update(url=f"http://127.0.0.1:{server.server_port}", requests=0, refusing=False)
        vars(server).update(blobs={}, files={}, commits=[])
        site.variables |= dict(HF_ENDPOINT=server.url, HF_HUB_OFFLINE="0")
        site.variables |= dict(HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def write_tldr(site, pad):
    random = np.random.default_rng(0)

    def text():
        return [*random.integers(1, pad, 6).tolist(), 0, pad]

    queries = [text() for _ in range(32)]
    queries = [{"query_token": [pad, *tokens[:4]], "query_reference_response_token": tokens} for tokens in queries]
    labels = {"split": "valid1", "batch": "batch3", "extra": {"confidence": 5}}
    pairs = [dict(labels, query_response0_token=text(), query_response1_token=text(), choice=n % 2) for n in range(480)]
    site.make("queries", "pairs")
    for name, rows in (("queries", queries), ("pairs", pairs)):
        write_rows(site.folder / name / "train.jsonl", rows)
        write_rows(site.folder / name / "validation.jsonl", rows[:4])


def test_tldr_survives_a_requeue_in_its_second_stage(site, hub):
    if not shutil.which("accelerate", path=site.slurm.environment["PATH"]):
        pytest.skip("accelerate is not installed")
    write_tldr(site, pad=site.model("neox").vocab_size)
    site.make("slurm/logs")
    (site.folder / "deepspeed.yaml").write_text(ACCELERATE.format(port=free_port()))
    changes = {r"\S+details/(sft|reward|ppo)\w*.py": r"-m megalm.compat.tldr_\1", "poetry run ": ""}
    changes |= {r"cleanrl/\S+_filtered_\w+": "queries", r"cleanrl/\w+": "pairs", "array=0-3": "array=0"}
    changes |= {"EleutherAI/pythia-6.9b-deduped": "base", "cpus-per-gpu=10": "cpus-per-gpu=1", "steps=64": "steps=2"}
    changes |= {"--sft_model_path": "--total_episodes=4 --task.response_length=4 --sft_model_path"}
    job = site.submit(site.copy("tldr-benchmark.sbatch", changes))
    sft, reward, policy = (site.folder / f"models/base/{name}_model_44413" for name in ("sft", "reward", "policy"))

    def training():
        assert site.slurm.job(job)["JobState"] in ("PENDING", "RUNNING"), site.log()
        return (reward / "metrics.jsonl").exists() and (reward / "metrics.jsonl").read_text()

    until(training, 200)
    written = (sft / "model.safetensors").stat().st_mtime_ns
    site.slurm.run("scontrol", "requeue", job)
    until(lambda: site.slurm.job(job)["JobState"] == "PENDING")
    assert not (reward / "config.json").exists()
    assert site.finish(job)["Restarts"] == "1"
    assert "the run is finished at step 2" in site.log() and (sft / "model.safetensors").stat().st_mtime_ns == written
    assert "resuming from" in site.log() and [len(steps_in(out)) for out in (sft, reward, policy)] == [2, 60, 2]
    assert loaded(reward, "AutoModelForSequenceClassification").num_labels == 1
    assert loaded(policy).model_type == "gpt_neox" and "bf16, ZeRO-2" in site.log()
    assert [name.split("__")[1] for name in hub.commits] == ["sft", "reward", "ppo_left_padding"]
    assert json.loads(hub.files["config.json"]) == json.loads((policy / "config.json").read_text())
    assert len(list(site.folder.glob("wandb/offline-*"))) == 4
