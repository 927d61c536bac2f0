"""Weight formats. Nothing outside this package decides anything from a weight's dtype."""

from torch import Tensor

from tilestep.formats.base import WeightFormat
from tilestep.formats.dense import Dense
from tilestep.formats.int8 import Int8

# A format that is listed here is served, and is checked by the tests and by `tilestep check`.
FORMATS: dict[str, WeightFormat] = {format.name: format for format in (Int8(), Dense())}

_BY_DTYPE = {dtype: format for format in FORMATS.values() for dtype in format.code_dtypes}
CODE_DTYPES = tuple(_BY_DTYPE)


def format_of(codes: Tensor) -> WeightFormat:
    """The format of weights whose dtype is one of CODE_DTYPES."""
    return _BY_DTYPE[codes.dtype]
