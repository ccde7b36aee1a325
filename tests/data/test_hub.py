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

    def unreachable(name, local_files_only=False, **options):
        asked.append(name)
        if not local_files_only:
            raise ConnectionError("no route\nand many more lines")
        return download(name, local_files_only=True, cache_dir=tmp_path / "cache", **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreachable)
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
    with pytest.raises(UserError, match=r"owner/other is not a local folder.*\(no route\)"):
        resolve_folder("owner/other", ["config.json"])
