from pathlib import Path

import huggingface_hub
import pytest

from megalm.errors import UserError
from megalm.hub import resolve_folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The real client, offline, over a cache of our own. Gives the names that it is asked for."""
    snapshot = tmp_path / "cache" / "models--owner--model" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(snapshot.name)
    asked, download = [], huggingface_hub.snapshot_download

    def recorded(name, **options):
        asked.append(name)
        return download(name, **options)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", recorded)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return asked


def test_a_local_folder_outranks_the_hub(cache):
    Path("owner/model").mkdir(parents=True)
    assert resolve_folder("owner/model", ["*"]) == Path("owner/model")
    assert cache == []


@pytest.mark.parametrize(
    "name", ["", "./run", "../run", "/no/such", "~/no-such", "a/b/c", "cache/typo", "run/", "x.json"]
)
def test_a_path_never_reaches_the_hub(cache, name):
    with pytest.raises(UserError, match="does not exist"):
        resolve_folder(name, ["*"])
    assert cache == []


def test_offline(cache):
    assert (resolve_folder("owner/model", ["config.json"]) / "config.json").is_file()
    with pytest.raises(UserError, match=r"owner/other is not a local folder.*\(Cannot find an appropriate cached"):
        resolve_folder("owner/other", ["config.json"])


def test_only_the_first_line_of_the_client_s_error_is_quoted(cache, monkeypatch):
    def unreachable(name, **options):
        raise ConnectionError("no route\nand many more lines")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreachable)
    with pytest.raises(UserError, match=r"owner/model is not a local folder.*\(no route\).*HF_HUB_OFFLINE=1"):
        resolve_folder("owner/model", ["config.json"])
