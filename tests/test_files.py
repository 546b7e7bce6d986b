import os

import pytest

from pawl.errors import InputError
from pawl.files import read_text, staged_folder, write_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_usual_encoding_and_line_end_reads_alike(tmp_path, encoding, line_end):
    (tmp_path / "a").write_bytes(f"café “5 €”{line_end}next".encode(encoding))
    assert read_text(tmp_path / "a") == "café “5 €”\nnext"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"PK\x03\x04\0\0", "not a text file"),
        ("café\n".encode() + b"caf\xe9", "a:2  The text is damaged"),
    ],
)
def test_bytes_that_would_be_misread_are_refused(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "a")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Kde je můj balíček? Čekám už týden."),
        ("cp1251", "Где мой заказ?"),
        ("cp1252", "perché è così"),
        ("cp1253", "Πού είναι η παραγγελία μου"),
        ("cp1254", "Siparişim nerede, çok geç kald\u0131"),
        ("cp1257", "Kur ir mans sūtījums? Es gaidu jau nedēļu"),
        ("cp932", "荷物がまだ届いていません。確認してください。"),
        ("cp936", "我的订单在哪里"),
    ],
)
def test_one_line_in_a_windows_code_page_is_read_rightly_among_many_in_english(tmp_path, encoding, text):
    (tmp_path / "a").write_bytes(("Where is my parcel?\n" * 20_000 + text).encode(encoding))
    assert read_text(tmp_path / "a").endswith(f"\n{text}")


def test_a_write_that_fails_names_its_file(tmp_path):
    with pytest.raises(OSError, match=r"No space left on device: .*model'"), staged_folder(tmp_path / "model"):
        raise ValueError("Error while serializing: I/O error: No space left on device (os error 28)")


def test_a_missing_file_is_told_from_a_folder(tmp_path):
    (tmp_path / "train.jsonl").touch()
    with pytest.raises(InputError, match=r"no such file\. Did you mean train\.jsonl"):
        read_text(tmp_path / "train.json")
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path)


def test_a_failed_write_leaves_the_old_text_and_nothing_else(tmp_path):
    write_text(tmp_path / "a", "old")
    with pytest.raises(UnicodeEncodeError):
        write_text(tmp_path / "a", "\ud800")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a": "old"}


def fill(path, name):
    with staged_folder(path) as staged:
        (staged / name).touch(mode=0o600)


def tree(folder):
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*"))


def test_a_staged_folder_replaces_the_old_one_whole(tmp_path):
    fill(tmp_path / "model", "old")
    fill(tmp_path / "model", "new")
    assert tree(tmp_path) == ["model", "model/new"]


def test_after_a_kill_between_the_renames_even_a_failed_attempt_restores_the_old_folder(tmp_path):
    fill(tmp_path / ".model.old", "old")
    fill(tmp_path / ".model.new", "torn")
    with pytest.raises(OSError, match="disk full"), staged_folder(tmp_path / "model") as staged:
        assert tree(staged) == []
        raise OSError("disk full")
    assert tree(tmp_path) == ["model", "model/old"]


def test_results_have_the_permissions_that_the_umask_allows(tmp_path):
    previous = os.umask(0o027)
    try:
        fill(tmp_path / "model", "weights")
        write_text(tmp_path / "text", "")
    finally:
        os.umask(previous)
    modes = [(tmp_path / name).stat().st_mode & 0o777 for name in ("model", "model/weights", "text")]
    assert modes == [0o750, 0o640, 0o640]
