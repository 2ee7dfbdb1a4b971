import shutil

import pytest
from kernel_emulator import build_object, link, stage
from support import lacking


@pytest.fixture(scope="session")
def emulator_objects(tmp_path_factory):
    """The object file of each kernel source, and of the emulator itself."""
    if not shutil.which("g++"):
        lacking("g++")
    folder = stage(tmp_path_factory.mktemp("emulator"))
    return {path.name: build_object(path) for path in [*folder.glob("*.cu"), *folder.glob("*.cpp")]}


@pytest.fixture(scope="session")
def emulator(emulator_objects, tmp_path_factory):
    return link(tmp_path_factory.mktemp("ampere") / "emulator", emulator_objects.values())
