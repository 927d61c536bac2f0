"""Reading the text that `compare` scores."""

import json
import unicodedata
from importlib import resources
from pathlib import Path

from tilestep._core.files import FileError, read_bytes


def read_text(path: Path | None) -> str:
    """A user's text, or else our own sample. It may be UTF-8, UTF-16 or UTF-32, with any line endings."""
    if path is None:
        return resources.files("tilestep.harness.compare").joinpath("sample.txt").read_text("utf-8")
    data = read_bytes(path)
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        name = encoding.removesuffix("-sig").upper()
        raise FileError(f"{path} is not {name} text (byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise FileError(f"{path} holds NUL characters, so it is not text; save it as UTF-8")
    if not text.strip():
        raise FileError(f"{path} holds no text")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n").rstrip()
