import json
import shutil

import pytest
import tokenizers

from megalm.data.pretraining.record import Record, keep_tokenizer, read_record, record_path, write_record
from megalm.errors import UserError
from megalm.tokenizer.backends import JsonTokenizer

TOKENIZER = JsonTokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "$": 1}, "a")), {"eos_token": "$"})


@pytest.fixture
def prefix(tmp_path):
    (tmp_path / "data").mkdir()
    for suffix in ".bin", ".idx":
        (tmp_path / f"data/v1.5{suffix}").write_bytes(bytes(range(200)))
    copy = keep_tokenizer(TOKENIZER.files(), tmp_path / "elsewhere")
    write_record(tmp_path / "data/v1.5", Record(TOKENIZER.fingerprint, 2, 1, True, copy))
    shutil.rmtree(tmp_path / "elsewhere")
    return tmp_path / "data/v1.5"


def test_it_moves_with_the_data(prefix, tmp_path):
    record = read_record(prefix.parent.rename(tmp_path / "moved") / prefix.name)
    assert record == Record(TOKENIZER.fingerprint, 2, 1, True)
    assert record.tokenizer_files() == TOKENIZER.files()
    assert (record.tokenizer().fingerprint, record.tokenizer().eod) == (TOKENIZER.fingerprint, 1)


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_it_is_not_believed_of_other_data(prefix, suffix):
    prefix.with_name(prefix.name + suffix).write_bytes(bytes(200))
    assert read_record(prefix) is None
    assert read_record(prefix.with_name("other")) is None


def test_a_changed_tokenizer_copy_is_not_used_and_is_mended(prefix):
    record = read_record(prefix)
    (record.tokenizer_folder / "tokenizer_config.json").write_text("{}")
    assert record.tokenizer_files() is None and record.tokenizer() is None
    keep_tokenizer(TOKENIZER.files(), prefix.parent)
    assert record.tokenizer_files() == TOKENIZER.files()


@pytest.mark.parametrize(("change", "message"), [({"version": 2}, "Upgrade"), ({"eod": "1"}, "damaged")])
def test_an_unreadable_one_is_refused(prefix, change, message):
    record_path(prefix).write_text(json.dumps(json.loads(record_path(prefix).read_text()) | change))
    with pytest.raises(UserError, match=message):
        read_record(prefix)
