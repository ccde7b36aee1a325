"""Records what a release writes and computes, for tests/release to hold later code to.

    mkdir ../release && git archive COMMIT | tar -x -C ../release
    python tools/freeze_release.py ../release tests/release/COMMIT

The release is driven through its command line alone, so this works on any checkout. The output folder gets:

    files/        the inputs, and every stored format as the release wrote it
    writes.json   the commands that wrote those files
    runs.json     losses and gradient norms: after resuming each stored run, and from scratch
    flags.json    each command's flags, without their help texts
    configs.json  the output of --print-config for a few command lines
    kernels.json  the signatures of what megalm_kernels exports

Never rewrite a frozen folder to make a test pass: users have files just like these.
"""

import argparse
import ast
import inspect
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import yaml

Json = dict[str, Any]

# Checkpoints store a few absolute paths, so the release runs in a folder whose name says nothing about the machine.
WORK = Path("/tmp/megalm-frozen")
INHERITED = ("PATH", "LD_LIBRARY_PATH", "TMPDIR")
SLURM_JOB = "7"

END = "<|endoftext|>"
WORDS = [consonant + vowel for consonant in "bdklmn" for vowel in "aeiou"]
# A reward function is the one place where a user's code runs while the lease is held.
REWARD_FUNCTION = """import shutil


def score(prompts, completions, **columns):
    shutil.copy("leased/lease.json", "lease.json")
    return [len(text) / 10 for text in completions]
"""

SIZES = "--num-layers 2 --hidden-size 8 --ffn-hidden-size 16 --num-attention-heads 4 --kv-channels 4 --seq-length 16"
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
MODELS = {
    "gpt2": f"--arch gpt2 {SIZES} --kv-channels 2 --init-method-std 0.3",
    "neox": f"--arch neox {SIZES} --num-attention-heads 2 --rotary-percent 0.5 --init-method-std 0.3",
    "llama": f"--arch llama {SIZES} --num-query-groups 2 --init-method-std 0.3",
    "qwen3": f"--arch qwen3 {SIZES} --num-query-groups 2 --init-method-std 0.3",
}
# A large epsilon keeps Adam from blowing rounding noise in tiny gradients up to whole steps.
TRAIN = "--cpu --global-batch-size 8 --lr 1e-2 --adam-eps 1e-3 --log-interval 1"
BLEND = "--data-path 0.7 data/web_text_document 0.3 data/code_text_document --split 8,1,1 --eval-iters 1"
EARLIER_BLEND = "--data-path 0.5 data/web_text_document 0.5 data/books_text_document"
TUNE = f"{TRAIN} --init-from export --eval-share 0.2"
SAMPLE = "--max-new-tokens 4 --ppo-epochs 2 --lr 2e-3"
FINISHED = (
    f"megalm pretrain {MODELS['qwen3']} --num-layers 1 {TRAIN} {BLEND} --train-iters 2 --save finished "
    "--export-to export --push-to-hub owner/tiny"
)


@dataclass(frozen=True)
class Run:
    """A run of six steps that is saved after the third."""

    flags: str
    saved_on: str
    resumed_on: tuple[str, ...]
    before: str = ""  # Flags for its first step, if those differ.


RUNS = {
    "pretrain": Run(
        f"pretrain {MODELS['llama']} {TRAIN} {BLEND} --rotary-scaling yarn --rotary-scaling-factor 2 "
        "--rotary-original-length 8 --lr-warmup-iters 2 --lr-decay-style cosine --loss-by-position 2",
        "--tp 2 --pp 2 --dp 2",
        ("--tp 2 --pp 2 --dp 2", "", "--cp 2"),
        before=EARLIER_BLEND,  # So that the data position has a retired source, and a blend that began mid-run.
    ),
    "deepspeed": Run(
        f"pretrain {MODELS['gpt2']} --num-layers 1 {NO_DROPOUT} {TRAIN} {BLEND}", "--dp 2 --zero-stage 3", ("--dp 2",)
    ),
    # Every step overflows, so the loss scale falls alike on any CPU. It stops early, since such a run ends in an error.
    "fp16": Run(
        f"pretrain {MODELS['llama']} --num-layers 1 --kv-channels 2 {TRAIN} {BLEND} --eval-iters 0 --fp16 "
        "--initial-loss-scale 1e12 --train-iters 9 --exit-interval 3",
        "",
        ("",),
    ),
    "sft": Run(
        f"sft {TUNE} --train-data inputs/answers.jsonl --eval-new-tokens 4 --samples-dir samples/sft",
        "--dp 2",
        ("--dp 2", ""),
    ),
    "reward": Run(f"reward {TUNE} --train-data inputs/pairs.jsonl --keep-best loss", "", ("", "--tp 2")),
    "rater": Run(
        f"rater {MODELS['neox']} --num-layers 1 {TRAIN} --tokenizer-model inputs/tokenizer "
        "--train-data inputs/judgments.jsonl --label-field style facts --eval-share 0.2",
        "",
        ("",),
    ),
    "ppo": Run(
        f"ppo {TUNE} {SAMPLE} --train-data inputs/answers.jsonl --reward-model reward --kl-target 1 --kl-horizon 100 "
        "--missing-eos-penalty none --samples-dir samples/ppo",
        "",
        ("", "--tp 2"),
    ),
}

FROM_SCRATCH = {
    "gpt2": f"{MODELS['gpt2']} {NO_DROPOUT} --prefix-lm",
    "neox": MODELS["neox"],
    "llama": MODELS["llama"],
    "qwen3": f"{MODELS['qwen3']} --reset-attention-mask --reset-position-ids --eod-mask-loss",
    "llama on tp 2 x pp 2": f"{MODELS['llama']} --tp 2 --pp 2 --sequence-parallel --micro-batch-size 2",
    "gpt2 with dropout": MODELS["gpt2"],
    "gpt2 with dropout on tp 2": f"{MODELS['gpt2']} --tp 2",
}
MACHINE_DEPENDENT = re.compile(r".*_(time|per_s|wait|bytes)|tflops|mfu")
PLACEHOLDERS = {"N": "int", "INT": "int", "X": "float", "FLOAT": "float", "TEXT": "str", "STR": "str"}
FP16_RESULTS = ("step", "lr", "samples", "loss_scale", "skipped")

CONFIGS = (
    "megalm pretrain",
    "megalm pretrain --arch gpt2 --vocab-size 50257 --seq-length 1024 --train-iters 100",
    "megalm pretrain --config inputs/config.yaml --lr=2e-4 --no-sequence_parallel --tensor-model-parallel-size 2",
    "megalm pretrain --load pretrain --train-iters 9",
    "megalm sft --init-from export --train-data inputs/answers.jsonl",
    "megalm reward --init-from export --train-data inputs/pairs.jsonl",
    "megalm rater --init-from export --train-data inputs/judgments.jsonl --label-field style",
    "megalm ppo --init-from export --reward-model reward --train-data inputs/answers.jsonl",
    "megalm.compat.prefix_lm --num-layers 2 --hidden-size 64 --vocab-size 32 --seq-length 16 --train-iters 9 "
    "--num-attention-heads 2 --micro-batch-size 4 --data-impl mmap --partition-activations --tp 2",
    "megalm.compat.tldr_sft --base_model owner/model --lr 1e-5 --dp 8 --bf16 --zero-stage 2",
    "megalm.compat.tldr_reward --base_model owner/model",
    "megalm.compat.tldr_ppo --base_model owner/model --sft_model_path models/sft --reward_model_path models/reward",
    "megalm.compat.run_clm --model_type gpt2 --n_layer 2 --do_train --max_steps 9 --block_size 16 --output_dir out "
    "--data-path data/web_text_document",
)


@dataclass(frozen=True)
class Write:
    """Commands, and the files and folders that they make. A command that ends in `> FILE` prints its file."""

    commands: list[str]
    outputs: list[str]
    variables: dict[str, str] = field(default_factory=dict)


def run_command(name: str, layout: str) -> str:
    outputs = f"--save {name} --keep-last 1 --metrics-file metrics/{name}.jsonl"
    command, _, flags = RUNS[name].flags.partition(" ")
    return f"megalm {command} --train-iters 6 --eval-interval 3 {flags} {outputs} {layout}".strip()


def writes() -> dict[str, Write]:
    """In order: each may read what an earlier one wrote."""
    preprocess = "megalm preprocess --tokenizer-model inputs/tokenizer --append-eod --workers 1"
    table = {
        "data": Write(
            [f"{preprocess} --input inputs/{s}.jsonl --output-prefix data/{s}" for s in ("web", "code", "books")],
            ["data"],
        ),
        "finished": Write([FINISHED], ["finished", "export"]),
    }
    for name, run in RUNS.items():
        commands = [f"{run_command(name, run.saved_on)} --exit-interval 3"]
        if run.before:
            commands = [f"{run_command(name, run.before)} --exit-interval 1", f"{commands[0]} --allow-data-change"]
        samples = [f"samples/{name}"] if "--samples-dir" in run.flags else []
        table[name] = Write(commands, [name, f"metrics/{name}.jsonl", *samples])
    leased = f"megalm ppo {TUNE} {SAMPLE} --train-data inputs/answers.jsonl --reward-function inputs/reward.py:score"
    table["lease"] = Write([f"{leased} --train-iters 1 --save leased"], ["lease.json"], {"SLURM_JOB_ID": SLURM_JOB})
    for name, source in (("generate", "export --greedy"), ("sample", "sft --seed 5")):
        flags = f"--cpu --input inputs/prompts.jsonl --max-new-tokens 4 --output {name}.jsonl"
        table[name] = Write([f"megalm generate --init-from {source} {flags}"], [f"{name}.jsonl"])
    plan = "megalm plan --arch llama --vocab-size 32000 --seq-length 2048 --gpus 4 --device H100 --top 2 --json"
    table["plan"] = Write([f"{plan} > plan.json"], ["plan.json"])
    return table


def write_inputs(folder: Path) -> None:
    draw = random.Random(0)

    def text(least: int, most: int) -> str:
        return " ".join(draw.choices(WORDS, range(1, len(WORDS) + 1), k=draw.randint(least, most)))

    def judgment() -> list[list[float]]:
        chance = draw.randint(1, 9)
        return [[-100, chance / 10], [(10 - chance) / 10, -100]]

    tables: dict[str, list[Json]] = {
        **{name: [{"text": text(10, 30)} for _ in range(20)] for name in ("web", "code", "books")},
        "answers": [{"prompt": text(2, 5), "completion": " " + text(1, 6)} for _ in range(25)],
        "pairs": [{"prompt": text(2, 5), "chosen": " " + text(1, 3), "rejected": " " + text(4, 6)} for _ in range(25)],
        "judgments": [{"texts": [text(2, 6), text(2, 6)], "style": judgment(), "facts": judgment()} for _ in range(25)],
        "prompts": [{"prompt": text(2, 5), "id": number} for number in range(3)],
    }
    vocabulary = {word: number for number, word in enumerate([END, "?", *WORDS])}
    switches = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": END, "special": True, **switches}],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    config = "arch: llama\nnum_layers: 4\nvocab-size: 1000\nseq-length: 64\ntrain-iters: 9\nlr: 1e-4\n"
    files = {
        **{f"{name}.jsonl": "".join(json.dumps(row) + "\n" for row in rows) for name, rows in tables.items()},
        "tokenizer/tokenizer.json": json.dumps(tokenizer),
        "tokenizer/tokenizer_config.json": json.dumps({"eos_token": END}),
        "reward.py": REWARD_FUNCTION,
        "config.yaml": config + "sequence-parallel: true\nrampup-batch-size: 8 8 64\n",
    }
    (folder / "tokenizer").mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_text(content)


class Hub(HTTPServer):
    """A stand-in for the Hugging Face hub on loopback, which accepts any upload."""

    requests = 0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}"

    @property
    def variables(self) -> dict[str, str]:
        switches = {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        return {"HF_ENDPOINT": self.url, **switches}


class HubHandler(BaseHTTPRequestHandler):
    server: Hub

    def do_POST(self) -> None:
        self.server.requests += 1
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        repo = f"{self.server.url}/owner/tiny"
        answer: Any = {"url": repo, "commitUrl": f"{repo}/commit/1", "commitOid": "1"}
        if "/tree/" in self.path:
            answer = []
        elif "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            answer = {"files": [dict(path=path, uploadMode="regular", shouldIgnore=False) for path in paths]}
        content = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def serving_hub() -> Iterator[Hub]:
    with Hub(("127.0.0.1", 0), HubHandler) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@dataclass(frozen=True)
class Checkout:
    """Runs a checkout's programs in new processes, with none of the user's settings, caches or tokens."""

    root: Path
    home: Path
    hub: Hub

    def python(self, words: list[str], folder: Path, **variables: str) -> str:
        environment = {name: os.environ[name] for name in INHERITED if name in os.environ} | self.hub.variables
        environment |= {"HOME": str(self.home), "OMP_NUM_THREADS": "1", "COLUMNS": "10000"}
        environment |= {"PYTHONPATH": f"{self.root}{os.pathsep}{self.root / 'kernels'}", **variables}
        done = subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{shlex.join(words)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def run(self, command: str, folder: Path, **variables: str) -> str:
        """Returns what `python -m COMMAND` prints."""
        command, _, file = command.partition(" > ")
        printed = self.python(["-m", *shlex.split(command)], folder, **variables)
        if file:
            (folder / file).write_text(printed)
        return printed


def commands_in(usage: str) -> list[str]:
    return re.findall(r"^  ([a-z][a-z-]*(?: [a-z-]+)?)  ", usage, re.MULTILINE)


def flags_in(usage: str) -> dict[str, Json]:
    """The flags and positional arguments in the output of --help, printed with COLUMNS wide enough not to wrap.

    `default` is None if the help shows none, and absent if it describes one in prose, such as "the tokenizer's".
    """
    flags = {}
    for entry in re.findall(r"^  (?:--|[A-Z]+\b).*(?:\n {3,}\S.*)*", usage, re.MULTILINE):
        form = re.split(r"\s{2,}| \(default", entry.strip())[0]
        form, _, native = form.partition(" = ")  # A megalm.compat program names the megalm flag that it sets.
        name, *aliases = re.findall(r"(?:^|, )(--[\w.-]+)", form) or [form]
        value = form.rpartition(", ")[2].partition(" ")[2]
        kind = value.partition(" ")[0].removesuffix("...")
        flag: Json = {"values": "+" if "..." in value else int(bool(value))}
        if aliases:
            flag["aliases"] = aliases
        if not name.startswith("--"):
            flag["values"] = "+" if f"{name}..." in usage else 1
        if kind and not kind.isupper():
            flag["choices"] = re.split("[,|]", kind.strip("{}"))
        elif kind in PLACEHOLDERS:
            flag["type"] = PLACEHOLDERS[kind]
        if native:
            flag["sets"] = native
        shown = re.search(r"\(default: ((?:[^()]|\([^()]*\))*)\)[^()]*$", entry)
        with suppress(ValueError):
            flag["default"] = _default(shown[1], flag) if shown else None
        flags[name] = flag
    return flags


def _default(text: str, flag: Json) -> Any:
    """Raises ValueError for prose."""
    if not flag["values"]:
        return bool(["False", "True"].index(text)) or None
    if text.startswith(("(", "[")):
        return list(ast.literal_eval(text))
    if flag.get("type") in ("int", "float"):
        return int(text) if text.isdecimal() else float(text)
    if " " in text or text not in flag.get("choices", [text]):
        raise ValueError(text)
    return [text] if flag["values"] == "+" else text


def kernel_signatures() -> dict[str, list[Json] | None]:
    """The parameters of each export of megalm_kernels, and of its public methods and operations. None: a property."""
    import megalm_kernels

    found: dict[str, Any] = {}
    for name in megalm_kernels.__all__:
        found[name] = export = getattr(megalm_kernels, name)
        for member in vars(export) if inspect.isclass(export) else ():
            if not member.startswith("_"):
                found[f"{name}.{member}"] = getattr(export, member)
    return {name: _parameters(value) if callable(value) else None for name, value in found.items()}


def _parameters(function: Any) -> list[Json]:
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        entry, default = {"name": parameter.name, "kind": parameter.kind.name}, parameter.default
        if default is not parameter.empty:
            entry["default"] = "a function" if callable(default) else repr(default)
        parameters.append(entry)
    return parameters


def results_in(metrics_file: Path) -> list[Json]:
    """The file's records, less the timings, and less the losses of an fp16 run, which each CPU rounds its own way."""
    records = [json.loads(line) for line in metrics_file.read_text().splitlines()]
    if "loss_scale" in records[0]:
        return [{name: record[name] for name in FP16_RESULTS if name in record} for record in records]
    return [{name: record[name] for name in record if not MACHINE_DEPENDENT.fullmatch(name)} for record in records]


def record_runs(release: Checkout, files: Path) -> Json:
    commands = {
        f"{name} resumed on {layout or 'one rank'}": (run_command(name, layout), f"metrics/{name}.jsonl")
        for name, run in RUNS.items()
        for layout in run.resumed_on
    }
    for name, flags in FROM_SCRATCH.items():
        command = f"megalm pretrain {flags} {TRAIN} {BLEND} --train-iters 3 --seed 7 --metrics-file new.jsonl"
        commands[f"{name} from scratch"] = (command, "new.jsonl")

    def record(command: str, metrics_file: str) -> Json:
        with tempfile.TemporaryDirectory() as name:
            folder = shutil.copytree(files, Path(name, "files"))
            release.run(command, folder)
            return {"command": command, "metrics_file": metrics_file, "records": results_in(folder / metrics_file)}

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(commands, pool.map(lambda job: record(*job), commands.values()), strict=True))


def record_flags(release: Checkout, folder: Path) -> list[Json]:
    """Groups of flags, each with the programs that share them."""
    programs = [f"megalm {name}" for name in commands_in(release.run("megalm --help", folder))]
    modules = sorted(release.root.glob("megalm/compat/*.py"))
    programs += [f"megalm.compat.{path.stem}" for path in modules if '"__main__"' in path.read_text()]
    takers: dict[tuple[str, str], list[str]] = defaultdict(list)
    for program in programs:
        for name, flag in flags_in(release.run(f"{program} --help", folder)).items():
            takers[name, json.dumps(flag)].append(program)
    groups: dict[tuple[str, ...], Json] = {(program,): {} for program in programs}
    for (name, text), sharing in takers.items():
        groups.setdefault(tuple(sharing), {})[name] = json.loads(text)
    return [{"programs": sharing, "flags": flags} for sharing, flags in groups.items()]


def freeze(release: Checkout, output: Path) -> None:
    files = output / "files"
    WORK.mkdir()
    try:
        write_inputs(WORK / "inputs")
        for name, write in writes().items():
            print(f"writing {name}", flush=True)
            for command in write.commands:
                release.run(command, WORK, **write.variables)
        shutil.rmtree(WORK / "leased")
        lease = json.loads((WORK / "lease.json").read_text())
        (WORK / "lease.json").write_text(json.dumps(lease | {"host": "another-node"}))
        shutil.copytree(WORK, files, ignore=shutil.ignore_patterns("__pycache__"))
    finally:
        shutil.rmtree(WORK)

    print("recording", flush=True)
    signatures = "import json, runpy, sys; print(json.dumps(runpy.run_path(sys.argv[1])['kernel_signatures']()))"
    records = {
        "writes": {name: vars(write) for name, write in writes().items()},
        "flags": record_flags(release, files),
        "configs": {line: yaml.safe_load(release.run(f"{line} --print-config", files)) for line in CONFIGS},
        "kernels": json.loads(release.python(["-c", signatures, os.path.abspath(__file__)], files)),
        "runs": record_runs(release, files),
    }
    for name, record in records.items():
        (output / f"{name}.json").write_text(_dumps(record, {"runs": 3, "flags": 3, "configs": 1}.get(name, 2)) + "\n")


def _dumps(value: Any, depth: int, indent: str = "") -> str:
    """JSON with a line for each item down to `depth`, which keeps the files small and easy to grep."""
    if not (depth and value and isinstance(value, dict | list)):
        return json.dumps(value)
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _dumps(item, depth - 1, inner) for item in value) + f"\n{indent}]"
    lines = [f"{inner}{json.dumps(key)}: {_dumps(item, depth - 1, inner)}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="a folder with the release's source")
    parser.add_argument("output", type=Path, help="the folder to write, which must not exist")
    arguments = parser.parse_args()
    if not (arguments.checkout / "megalm" / "__main__.py").is_file():
        parser.error(f"{arguments.checkout} is not a checkout of megalm.")
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists, and a frozen release is never rewritten. Name a new folder.")
    if WORK.exists():
        parser.error(f"{WORK} exists. Delete it, unless another release is being frozen right now.")
    with tempfile.TemporaryDirectory() as home, serving_hub() as hub:
        freeze(Checkout(arguments.checkout.resolve(), Path(home), hub), arguments.output.resolve())


if __name__ == "__main__":
    main()
