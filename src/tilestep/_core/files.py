"""Files that users keep: written whole or not at all, and stamped with a format version."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class FileError(ValueError):
    """A file cannot be read or written. The message names it."""


def check_writable(path: Path) -> None:
    """Refuse a hopeless destination before the work that would fill it."""
    if path.is_dir():
        raise FileError(f"cannot write {path}: it is a folder")
    if path.exists() and not path.is_file():
        raise FileError(f"cannot write {path}: it is not a regular file")
    if not path.resolve().parent.is_dir():
        raise FileError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path.resolve().parent, os.W_OK):
        raise FileError(f"cannot write {path}: the folder {path.parent} is not writable")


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
        temporary.replace(final)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from error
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
    if str(header.get("version")) != str(version):
        raise FileError(f"{path} has format version {header.get('version')}; this tilestep reads version {version}")


def write_json(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    text = json.dumps({"format": kind, "version": version, **content}, indent=1, allow_nan=False)
    with replacing(path) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path, kind: str, version: int) -> dict[str, Any]:
    data = read_bytes(path)
    try:
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is damaged: it is not valid JSON ({error})") from error
    check_format(path, content, kind, version)
    return content
