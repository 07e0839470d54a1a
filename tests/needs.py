"""What some tests need from outside the repository. Its absence skips them, except in CI."""

import os
import shutil
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(path):
    """A file or folder under ../shared. Call it inside the test, not at import."""
    if not (SHARED / path).exists():
        missing(f"needs ../shared/{path}")
    return SHARED / path


def program(name):
    return shutil.which(name) or missing(f"needs {name} on PATH")
