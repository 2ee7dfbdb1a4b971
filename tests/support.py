"""Helpers that tests share."""

import os

import pytest


def lacking(what):
    """Skip for want of a tool. CI installs every tool, so there it is a failure."""
    if os.environ.get("METAFIT_REQUIRE_TOOLS"):
        pytest.fail(f"needs {what}, which CI must install")
    pytest.skip(f"needs {what}", allow_module_level=True)
