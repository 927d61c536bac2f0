"""Timings on disk. Each race has a file of its own, so that servers which share the folder lose none."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path

from tilestep._core.files import FileError, read_json, write_json
from tilestep.integrations.common.timings import Timings

_FORMAT, _VERSION = "tilestep-calibration", 1
Key = Mapping[str, str]  # All that the timings depend on.


@dataclasses.dataclass
class _File:
    key: dict[str, str]
    timings: Timings

    def __post_init__(self) -> None:
        if not self.timings.laps:
            raise ValueError("it has no laps")


class TimingsCache:
    """A file that cannot be read or written gets a warning, and costs only a race."""

    def __init__(self, folder: Path, logger: logging.Logger) -> None:
        self.folder, self._logger = folder, logger

    def read(self, key: Key) -> Timings | None:
        path = self._path(key)
        try:
            content = read_json(path, _FORMAT, _VERSION, _File)[0] if path.exists() else None
        except (FileError, OSError) as error:
            self._logger.warning("tilestep calibrates again, since %s", error)
            return None
        return content.timings if content and content.key == key else None

    def write(self, key: Key, timings: Timings) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(self._path(key), _FORMAT, _VERSION, dataclasses.asdict(_File(dict(key), timings)))
        except (FileError, OSError) as error:
            self._logger.warning(
                "tilestep cannot keep its calibration, and will repeat it at the next start: %s", error
            )

    def _path(self, key: Key) -> Path:
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        return self.folder / f"{digest[:24]}.json"
