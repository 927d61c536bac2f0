"""Running a loaded transformers model's conv and experts through tilestep. Importing this imports no transformers."""

from tilestep.integrations.transformers.handle import Patch
from tilestep.integrations.transformers.patching import patch

__all__ = ["Patch", "patch"]
