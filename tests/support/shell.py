"""Running the command line in this process."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from tilestep.cli import main


def tilestep(*arguments):
    """The exit code and all that was printed. Any other exception, which a user would see as a traceback, escapes."""
    text = io.StringIO()
    argv = mock.patch.object(sys, "argv", ["tilestep", *map(str, arguments)])
    with argv, redirect_stdout(text), redirect_stderr(text), pytest.raises(SystemExit) as stopped:
        main()
    return stopped.value.code, text.getvalue()
