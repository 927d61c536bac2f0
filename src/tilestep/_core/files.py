"""Files that users keep: written whole or not at all, and stamped with a format version."""

import json
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


class FileError(ValueError):
    """A file cannot be read or written. The message names it."""


def expanded(name: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on ~typo)


def check_writable(path: Path) -> None:
    """Refuse a hopeless destination before the work that would fill it."""
    try:
        problem = _obstacle(path)
    except OSError as error:
        problem = error.strerror or str(error)
    if problem:
        raise FileError(f"cannot write {path}: {problem}")


def _obstacle(path: Path) -> str:
    with suppress(FileNotFoundError, NotADirectoryError):
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            return "it is a folder" if stat.S_ISDIR(mode) else "it is not a regular file"
        if not os.access(path, os.W_OK):  # A rename would replace it all the same.
            return "it is read-only"
    if not (folder := path.resolve().parent).is_dir():
        return f"the folder {path.parent} does not exist"
    return "" if os.access(folder, os.W_OK) else f"the folder {path.parent} is not writable"


def check_replaceable(path: Path, kind: str, read: Callable[[Path], object]) -> None:
    """As `check_writable`, and refuse to replace what `read` does not take: a slip must not cost someone an input."""
    check_writable(path)
    if path.exists() and path.stat().st_size:
        try:
            read(path)
        except FileError as error:
            raise FileError(f"cannot write {path}: it exists and is not {kind}; remove it or choose another") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` only if the block ends well."""
    check_writable(path)
    final = path.resolve()
    temporary = final.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        with suppress(OSError):  # There may be no old file, and some file systems have no modes.
            shutil.copymode(final, temporary)
        temporary.replace(final)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary.unlink(missing_ok=True)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error


def check_format(path: Path, header: Any, kind: str, version: int) -> None:
    """Require the `format` and `version` entries that every tilestep file has."""
    if not isinstance(header, dict) or header.get("format") != kind:
        raise FileError(f'{path} is not a {kind} file: it has no "format": "{kind}" entry')
    if header.get("version") is None:
        raise FileError(f'{path} is damaged: it has no "version"')
    if str(header["version"]).removesuffix(".0") != str(version):
        raise FileError(f"{path} has format version {header['version']}; this tilestep reads version {version}")


def write_json(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    text = json.dumps({"format": kind, "version": version, **content}, indent=1, allow_nan=False)
    with replacing(path) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path, kind: str, version: int) -> dict[str, Any]:
    data = read_bytes(path)
    try:
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
        content = json.loads(data)
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not Unicode text (byte {error.start}); save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is damaged: it is not valid JSON ({error})") from error
    check_format(path, content, kind, version)
    return content
