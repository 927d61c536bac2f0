"""Reading the text that `compare` scores."""

import codecs
import unicodedata
from importlib import resources
from pathlib import Path

from tilestep._core.files import FileError, read_bytes

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def read_text(path: Path | None) -> str:
    """A user's text, or else our own sample. UTF-8, or UTF-16 or UTF-32 with a byte-order mark; any line endings."""
    if path is None:
        return resources.files("tilestep.harness").joinpath("sample.txt").read_text("utf-8")
    data = read_bytes(path)
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        name = encoding.removesuffix("-sig").upper()
        raise FileError(f"{path} is not {name} text (byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise FileError(f"{path} holds NUL characters, so it is binary or UTF-16 with no mark; save it as UTF-8")
    if not text.strip():
        raise FileError(f"{path} holds no text")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n").rstrip()
