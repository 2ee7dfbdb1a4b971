import json

import pytest
from drawn_photos import scene, shirt

from metafit.bench import steps
from metafit.cli import bench
from metafit.runtime.session import Session


def test_a_whole_request_is_timed_anew_and_in_each_format(bundle, tmp_path, monkeypatch, capsys):
    scene().save(person := tmp_path / "me.jpg")
    shirt().save(garment := tmp_path / "shirt.png")
    sessions, run = set(), Session.run

    def counting_encodings(work):
        """Stand in for the clock: a step takes a second, and one more for each photo it encodes."""

        def measure():
            [session] = sessions
            before = session.encodings.misses
            work()
            return 1 + session.encodings.misses - before

        return measure

    monkeypatch.setattr(Session, "run", lambda *a, **k: sessions.add(a[0]) or run(*a, **k))
    monkeypatch.setattr(steps, "wall_clock", counting_encodings)
    options = f"--engine={bundle}", "--runs=2", "--json=-", "--photos", str(person), str(garment)
    assert bench.main(options) == 0
    timed = json.loads(capsys.readouterr().out)["steps"]
    for kind, seconds in (("new", 4), ("known", 2)):
        for name in ("PNG", "JPEG", "WebP"):
            assert timed[f"in all: a {kind} pair, as {name}"]["p90_ms"] == pytest.approx(
                1e3 * seconds
            )
