"""The probe of `serve-bench`, for a server that must wait for its turn on the card. `model_figures.py` starts those.

vLLM asks for its worker's extension when it has imported all else, and has not yet touched the card. We answer only
once the file that CARD_TURN names is there.
"""

import os
import time
from pathlib import Path
from typing import Any

VARIABLE = "CARD_TURN"


def __getattr__(name: str) -> Any:
    if name != "Probe":
        raise AttributeError(name)
    from tilestep.harness.serving.probe import Probe

    while not Path(os.environ[VARIABLE]).exists():
        time.sleep(0.1)
    return Probe
