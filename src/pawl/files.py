"""Reading text as people save it, and writing so that a kill leaves the old version or the new one."""

import ctypes
import logging
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pawl.errors import InputError, did_you_mean

log = logging.getLogger(__name__)

_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp874", "cp932", "gb18030", "cp949", "big5", *(f"cp{page}" for page in range(1250, 1259))),
)
"""Unicode, and the code pages that Windows saves in."""
_BLOCK = 1 << 18


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """With `\\n` line ends and no byte-order mark. `encoding` is for a file that is not UTF-8."""
    path = Path(path)
    data = read_bytes(path)
    text = _decode(data, path, encoding)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        cause = "This is not a text file: it holds NUL bytes."
        raise InputError(f"{cause} Remove them, or save it as UTF-8 text.", f"{path}:{line}")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def text_blocks(path: Path, encoding: str | None = None) -> Callable[[], Iterator[str]]:
    """A function that gives the text of `read_text` in blocks of whole lines. Only UTF-8 is never held all at once."""

    def blocks() -> Iterator[str]:
        with path.open(encoding="utf-8") as file:
            block = file.read(_BLOCK).lstrip("\ufeff")
            while block:
                yield block + file.readline()
                block = file.read(_BLOCK)

    with suppress(OSError, ValueError):  # `read_text` decodes it, or says why not
        if path.is_file() and not any("\0" in block for block in blocks()):
            return blocks
    whole = [read_text(path, encoding)]
    return lambda: iter(whole)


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


def _decode(data: bytes, path: Path, encoding: str | None) -> str:
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode()
    name = encoding or _detected(data)
    try:
        text = data.decode(name)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        fix = "Save it as UTF-8, or for a file of rows name its code page in data.encoding."
        raise InputError(f"The text is damaged or in an unknown encoding. {fix}", f"{path}:{line}") from None
    if encoding is None and not name.lower().startswith("utf"):
        log.warning("%s is not UTF-8, so it was read as %s. If that is wrong, set data.encoding.", path.name, name)
    return text


def _detected(data: bytes) -> str:
    """Lines of plain English would outvote the others, and a few accents fit many code pages about as well."""
    import chardet  # slow to import, and most files are UTF-8

    lines = data if b"\0" in data else b"\n".join(line for line in data.splitlines() if not line.isascii())
    guesses = chardet.detect_all(lines, ignore_threshold=True, include_encodings=_ENCODINGS, no_match_encoding=None)
    close = [guess["encoding"] for guess in guesses if guess["confidence"] >= 0.45 * guesses[0]["confidence"]]
    if "Windows-1252" in close:
        return "Windows-1252"
    return close[0] if close[0] and guesses[0]["confidence"] > 0.003 else "utf-8"  # which then says where it fails


def user_path(path: str | Path) -> Path:
    """Unlike pathlib's `expanduser`, this leaves `~nobody` as it is for the caller to find missing."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def write_text(path: str | Path, text: str) -> None:
    """Replace `path` with `text` in one step."""
    with staged_file(path) as staged:
        staged.write_bytes(text.encode())


@contextmanager
def staged_file(path: str | Path) -> Iterator[Path]:
    """A file to write, which becomes `path` if the block ends without an error."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = _hidden(path, "new")
    try:
        with naming(path):
            yield staged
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
        with naming(path):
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


def copy_folder(source: Path, target: Path) -> None:
    """`target` is replaced only once the copy is whole."""
    with staged_folder(target) as staged:
        shutil.copytree(source, staged, dirs_exist_ok=True)


def remove_folder(path: Path) -> None:
    """In one step, as far as a reader can tell."""
    if path.exists():
        hidden = _hidden(path, "removed")
        shutil.rmtree(hidden, ignore_errors=True)
        shutil.rmtree(path.rename(hidden))


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A write that fails does not say which file it was for. Those of safetensors and tokenizers raise no OSError."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise
    except Exception as error:
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error
        raise


@contextmanager
def room_kept(path: Path, size: int) -> Iterator[None]:
    """Hold `size` bytes of the disk in a file, and free them when the block ends, for what has to be written then."""
    try:
        with suppress(OSError), path.open("wb") as file:
            for _ in range(0, size, 1 << 20):
                file.write(bytes(1 << 20))
        yield
    finally:
        path.unlink(missing_ok=True)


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
