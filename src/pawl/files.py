"""Reading text as people save it, and writing so that a kill leaves the old version or the new one."""

import codecs
import ctypes
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pawl.errors import InputError, did_you_mean

log = logging.getLogger(__name__)

_BYTE_ORDER_MARKS = {  # UTF-32's begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Windows-1252 decodes nearly anything. UTF-8 sequences, or whole words of accented letters, show when it is wrong.
_NOT_WESTERN = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x80-\xff]{5}")


def read_text(path: str | Path) -> str:
    """The text of a user's file in UTF-8, UTF-16 or Windows-1252, with `\\n` line ends and no byte-order mark."""
    data = read_bytes(path := Path(path))
    if b"\0" in data and not _declared_encoding(data):
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        cause = "This is not a text file: it holds NUL bytes."
        raise InputError(f"{cause} Remove them, or save it as UTF-8 text.", f"{path}:{line}")
    return _decode(data, path).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        neighbours = (file.name for file in path.parent.glob("*"))
        raise InputError(f"There is no such file.{did_you_mean(path.name, neighbours)}", str(path)) from None
    except IsADirectoryError:
        raise InputError("This is a folder. Name a file inside it.", str(path)) from None
    except OSError as error:
        raise InputError(f"The file cannot be read: {error.strerror}.", str(path)) from None
    except ValueError:
        raise InputError("No file can have this name. Retype it.", ascii(str(path))) from None


def _declared_encoding(data: bytes) -> str | None:
    if re.match(rb"([\t-~]\0){3}", data):
        return "utf-16-le"
    if re.match(rb"(\0[\t-~]){3}", data):
        return "utf-16-be"
    return next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)


def _decode(data: bytes, path: Path) -> str:
    declared = _declared_encoding(data)
    try:
        try:
            return data.decode(declared or "utf-8")
        except UnicodeDecodeError:
            if declared or _NOT_WESTERN.search(data):
                raise
        text = data.decode("cp1252")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError("The text is damaged or in an unknown encoding. Save it as UTF-8.", f"{path}:{line}") from None
    log.warning("%s is not UTF-8, so it was read as Windows-1252.", path.name)
    return text


def user_path(path: str | Path) -> Path:
    """Unlike pathlib's `expanduser`, this leaves `~nobody` as it is for the caller to find missing."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def write_text(path: str | Path, text: str) -> None:
    """Replace `path` with `text` in one step."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = _hidden(path, "new")
    try:
        staged.write_bytes(text.encode())
        _sync(staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
    _sync(path.parent)


@contextmanager
def staged_folder(path: str | Path) -> Iterator[Path]:
    """An empty folder to fill, which becomes `path` if the block ends without an error.

    Linux swaps it with an existing folder in one step. Elsewhere the old one first steps aside to `.NAME.old`.
    If a kill strands it there, the next call puts it back.
    """
    path = Path(path).resolve()
    if path.is_file():
        raise InputError("This is a file, so a folder cannot be written here. Choose another path.", str(path))
    staged, old = _hidden(path, "new"), _hidden(path, "old")

    def settle() -> None:
        if old.exists() and not path.exists():
            old.rename(path)
        for leftover in (staged, old):
            shutil.rmtree(leftover, ignore_errors=True)

    settle()
    staged.mkdir(parents=True)
    try:
        yield staged
        mode = staged.stat().st_mode & 0o666  # what the umask allows; some writers make their files private
        for entry in (*staged.rglob("*"), staged):
            if not entry.is_symlink():
                if entry.is_file():
                    entry.chmod(mode)
                _sync(entry)
        if not _exchange(staged, path):
            if path.exists():
                path.rename(old)
            staged.rename(path)
        _sync(path.parent)
    finally:
        settle()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two existing paths atomically, if the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    return rename is not None and rename(here, bytes(first), here, bytes(second), exchange) == 0


def _hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
