"""The manual says nothing that is not there: commands, flags, links and files."""

import json
import re

import pytest

from megalm.cli.main import COMMANDS, main, training_commands
from megalm.cli.parser import parse
from megalm.cli.task import with_group
from megalm.compat.table import read
from megalm.config import megatron
from megalm.config.flags import flags_of
from megalm.errors import UserError
from megalm.launch.slurm import options as submit
from megalm.plan.config import PlanFlags
from megalm.training.stored_config import CONFIG_FILE, HEADER, VERSION
from megalm.verify.trial import VerifyFlags
from support.compat import program
from support.manual import PAGES, ROOT, Step, ours_in, prose_of, steps_of
from support.manual_steps import RUN, appended_to, filled, why_not
from tools.flag_reference import PAGE, grammar, reference

FLAG = re.compile(r"(?<![\w-])--([a-z][\w.-]*\w|[a-z])(?![\w*-])")
LINK = re.compile(r"(?<!\\)\[[^\]]*\]\(([^)\s]+)\)")
CHECKOUT_PATH = re.compile(r"`((?:megalm|kernels|tests|tools|configs|benchmarks|docs)/[\w./-]*)`")
OUTPUTS = ("text", "json", "yaml")
THEIRS = {
    "torchrun": "nnodes nproc-per-node rdzv-backend rdzv-endpoint",
    "srun": "pty kill-on-bad-exit",
    "make gpu-check": "seconds",
    "accelerate": "config-file",
    "deepspeed": "module",
    "refused, from QuRater": "single-label-ablation",
    "refused, from Megatron": "fp8-format",
    "placeholders": "name",
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def plain(name):
    return name.lstrip("-").replace("_", "-")


def names_of(settings):
    for flag in flags_of(settings):
        for name in map(plain, (flag.name, *flag.aliases)):
            yield from (name, f"no-{name}") if flag.kind is bool else (name,)


@pytest.fixture(scope="module")
def known_flags():
    settings = filter(None, (grammar(command)[0] for command in COMMANDS))
    ours = {
        "config",
        "unset",
        "version",
        "help",
        plain(submit.THEN),
        *submit.OURS,
        *(name for each in settings for name in names_of(each)),
    }
    programs = [file.stem for file in (ROOT / "megalm/compat").glob("*.py") if "\nPROGRAM = " in file.read_text()]
    stood_in_for = {plain(option) for name in programs for option in program(name).options}
    stood_in_for |= set(map(plain, [*megatron.FLAGS, *megatron.REPLACED]))
    return ours | stood_in_for | set(" ".join(THEIRS.values()).split())


def test_the_flag_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == reference(), "run `python tools/flag_reference.py`"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_has_every_flag_in_the_help(command, capsys):
    try:
        main([*command.split(), "--help"])
    except SystemExit as exit:
        assert exit.code == 0
    listed = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    own, *shared = sections_for(command)
    assert listed or command == "requeue"
    for flag in set(listed) - {"--config", "--unset"}:
        assert any(re.search(rf"^(\| `|  ){flag}[ `]", part, re.MULTILINE) for part in (own, *shared)), flag


def sections_for(command):
    """The command's own section, and then the shared tables that name it."""
    commands, shared = PAGE.read_text(encoding="utf-8").split("\n## Shared flags\n")
    (own,) = [part for part in commands.split("\n## ") if part.startswith(f"megalm {command}\n")]
    return [own, *(part for part in shared.split("\nFor ")[1:] if f"`{command}`" in part.partition("\n")[0])]


@each_page
def test_every_block_is_run_or_listed(page):
    for language, text in steps_of(page):
        assert language in ("sh", "python", *OUTPUTS), f"name the language of this block:\n{text}"
        if language == "sh":
            run, listed = appended_to(text) is not None, why_not(text) is not None
            assert run != listed, f"put it in one of RUN and NOT_RUN, in tests/support/manual_steps.py: {text}"
        elif language == "json":
            assert [json.loads(line) for line in text.splitlines()]


def test_no_way_to_run_a_command_is_left_over():
    commands = [step.text for page in PAGES for step in steps_of(page) if step.language == "sh"]
    assert [pattern for pattern in RUN if not any(re.search(pattern, command) for command in commands)] == []


def test_blocks_are_cut_into_commands(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```sh\n# why\ncat > a <<'END'\nb\nEND\nsrun megalm data merge \\\n  --input 'a b' > c # d\n```\n")
    heredoc, merge = steps_of(page)
    assert heredoc == Step("sh", "cat > a <<'END'\nb\nEND")
    assert ours_in(merge.text) == ("data merge", ["--input", "a b"])


def parse_errors(page):
    """The error for each of the page's commands that megalm's parsers reject."""
    errors = []
    # FLAGS is filled with the flags of `megalm pretrain`, which are not another trainer's.
    texts = [re.sub(r"(megalm\.compat\.\w+) FLAGS", r"\1", text) for kind, text in steps_of(page) if kind == "sh"]
    for command, words in filter(None, (ours_in(filled(text)) for text in texts)):
        try:
            if command.startswith("compat."):
                read(program(command.removeprefix("compat.")), words)
            elif command == "submit":
                for stage in submit.stages_of(words, training_commands()):
                    parse(grammar(stage.task)[0], stage.words, stage.task, "")
            elif command in ("plan", "verify") and words[0] in COMMANDS:
                group = PlanFlags if command == "plan" else VerifyFlags
                parse(with_group(grammar(words[0])[0], group), words[1:], command, "")
            else:
                parse(grammar(command)[0], words, command, "")
        except UserError as error:
            errors.append(f"{command}: {error}")
    return errors


@each_page
def test_commands_parse_as_they_are_written(page, tmp_path, monkeypatch):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    for name in ("llama.yaml", "sft.yaml"):
        (tmp_path / name).touch()
    for run in (tmp_path / "runs/a", tmp_path / "runs/base"):
        run.mkdir(parents=True)
        (run / CONFIG_FILE).write_text(f"{HEADER}{VERSION}.")
    monkeypatch.chdir(tmp_path)
    assert parse_errors(page) == []


@pytest.mark.parametrize(
    "command",
    ["megalm pretrain", "torchrun pretrain.py", "megalm submit --nodes 2 sft", "python -m megalm.compat.run_clm"],
)
def test_a_command_that_does_not_parse_is_found(command, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```sh\n{command} --seed 1\n{command} --seed one\n```\n")
    (error,) = parse_errors(page)
    assert "--seed takes a whole number" in error


@each_page
def test_the_flags_named_exist(page, known_flags):
    named = {plain(name) for name in FLAG.findall(LINK.sub("", page.read_text(encoding="utf-8")))}
    slurms = {name for name in named if submit.VALUED.fullmatch(name) or submit.SWITCHES.fullmatch(name)}
    assert named - known_flags - slurms - {"no"} == set()


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_and_paths_lead_somewhere(page):
    broken = [path for path in CHECKOUT_PATH.findall(prose_of(page)) if not (ROOT / path).exists()]
    for link in LINK.findall(re.sub(r"`[^`\n]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if "://" not in link and not (target.exists() and (not anchor or anchor in anchors_of(target))):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    linked = {(ROOT / link).resolve() for link in LINK.findall(prose_of(ROOT / "README.md"))}
    assert [page.name for page in PAGES[1:] if page not in linked] == []
