from contextlib import ExitStack, nullcontext
from functools import cache

import pytest


@pytest.fixture(scope="module")
def load():
    """Loading is most of a small run's time, so the runs here share their models."""
    from metafit import TryOn

    with ExitStack() as stack:
        yield cache(lambda path, fit: stack.enter_context(TryOn.load(path, threads=1, fit=fit)))


@pytest.fixture
def model(load, bundle):
    return load(bundle, "pad")


@pytest.fixture
def metafit_run(bundle, load, tmp_path, monkeypatch):
    """The command, in an empty working folder."""
    from metafit.cli.run import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "metafit.cli.run.load_model", lambda args, _: nullcontext(load(args.engine, args.fit))
    )
    return lambda *options: main(["--engine", str(bundle), *options])
