"""Files that users keep: written whole or not at all, and stamped with a format version."""

import json
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

Schema = TypeVar("Schema")


class FileError(ValueError):
    """A file cannot be read or written. The message names it."""


def expanded(name: str | os.PathLike[str]) -> Path:
    """The path, with `~` as the home folder."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on ~typo)


def check_writable(path: Path) -> None:
    """Refuse a hopeless destination before the work that would fill it."""
    try:
        problem = _why_unwritable(path)
    except OSError as error:
        problem = error.strerror or str(error)
    if problem:
        raise FileError(f"cannot write {path}: {problem}")


def _why_unwritable(path: Path) -> str:
    with suppress(FileNotFoundError, NotADirectoryError):
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            return "it is a folder" if stat.S_ISDIR(mode) else "it is not a regular file"
        if not os.access(path, os.W_OK):  # A rename would replace it all the same.
            return "it is read-only"
    if not (folder := path.resolve().parent).is_dir():
        return f"the folder {path.parent} does not exist"
    return "" if os.access(folder, os.W_OK) else f"the folder {path.parent} is not writable"


def has_content(path: Path) -> bool:
    """Return whether the file exists and is not empty. `touch` and `mktemp` make empty ones, which we may replace."""
    return path.exists() and path.stat().st_size > 0


def check_replaceable(path: Path, kind: str, read: Callable[[Path], object]) -> None:
    """As `check_writable`, but also refuse to replace a file that `read` does not take, which may be an input."""
    check_writable(path)
    if has_content(path):
        try:
            read(path)
        except FileError as error:
            raise FileError(f"cannot write {path}: it exists and is not {kind}; remove it or choose another") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path, which becomes `path` only if the block raises nothing."""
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


def check_format(path: Path, header: Any, kind: str, newest: int) -> int:
    """Require the `format` and `version` entries that every tilestep file has, and return the version."""
    if not isinstance(header, dict) or header.get("format") != kind:
        raise FileError(f'{path} is not a {kind} file: it has no "format": "{kind}" entry')
    if header.get("version") is None:
        raise FileError(f'{path} is damaged: it has no "version"')
    known = [str(version) for version in range(1, newest + 1)]
    if (version := str(header["version"]).removesuffix(".0")) not in known:
        raise FileError(
            f"{path} has format version {header['version']}; this tilestep reads version {' or '.join(known)}"
        )
    return int(version)


def write_json(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    text = json.dumps({"format": kind, "version": version, **content}, indent=1, allow_nan=False)
    with replacing(path) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")


def parse_json(path: Path, source: str | None = None) -> Any:
    """Parse a JSON file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Errors call it `source`."""
    data = read_bytes(path)
    try:
        return json.loads(data)
    except UnicodeDecodeError as error:
        raise FileError(f"{source or path} is not Unicode text (byte {error.start}); save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise FileError(f"{source or path} is damaged: it is not valid JSON ({error})") from error


def read_json(path: Path, kind: str, newest: int, schema: type[Schema]) -> tuple[Schema, int]:
    """Read one of our files as the dataclass `schema`, with its version. `schema` may raise ValueError for a value."""
    import msgspec  # Imported here, so that a server which reads no file does not pay for it.

    content = parse_json(path)
    version = check_format(path, content, kind, newest)
    try:
        return msgspec.convert(content, schema, strict=False), version  # This takes 12.0 and "12" for 12.
    except msgspec.ValidationError as error:
        raise FileError(f"{path} is damaged: {error}") from error
