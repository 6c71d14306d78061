"""Helpers that several test modules share."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def missing(reason):
    """Skip for want of data, a model or a program. In CI nothing may be wanting."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"Not allowed to skip in CI: {reason}")
    pytest.skip(reason)
