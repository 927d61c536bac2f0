import json
from pathlib import Path
from typing import Any

TRY: Any = {"fold": 1, "up": None, "one": 1, "registers": 216, "decode_cap": 1}
if Path("/tmp/try.json").exists():
    TRY |= json.loads(Path("/tmp/try.json").read_text())
