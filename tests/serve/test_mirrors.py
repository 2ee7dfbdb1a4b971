"""`/mirror` on a real server, whose streams only paint the garment's colour on a frame's top."""

import base64
import io
import json
import re
import signal
import socket
from urllib.parse import urlsplit

import numpy as np
import pytest
from drawn_photos import encoded, scene, shirt
from fastapi.testclient import TestClient
from PIL import Image
from serving import PATIENCE, client_of, make_catalog, metric, running_server, wait_until
from websockets.client import ClientProtocol
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.protocol import State
from websockets.sync.client import connect
from websockets.uri import parse_uri

from metafit import TryOn
from metafit.serve.app import create_app

BLUE, RED = (20, 60, 160), (170, 40, 60)
PAINTING = """
import pathlib, time
from metafit import TryOn
from metafit.serve import process

class Painter:
    problem, opacity, close = None, 1.0, lambda _: None

    def __init__(self, garment):
        self.change(garment)

    def change(self, garment):
        pixels = garment.tensors["garment_pixels"]
        self.colour = pixels[len(pixels) // 2, pixels.shape[1] // 2]

    def __call__(self, frame, seconds):
        while (gate := pathlib.Path({gate!r})).exists():
            gate.with_suffix(".reached").touch()
            time.sleep(0.02)
        frame = frame.copy()
        frame[:32] = self.colour
        return frame

TryOn.can_stream, TryOn.stream = True, lambda _, garment: Painter(garment)
process.HEADER_SECONDS = 5
"""


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    """While this file exists, no frame is finished."""
    return tmp_path_factory.mktemp("gate") / "shut"


@pytest.fixture(scope="module")
def server(bundle, gate, tmp_path_factory):
    flags = "--catalog", make_catalog(tmp_path_factory.mktemp("catalog")), "--mirrors=2"
    flags += "--allow-origin=https://shop.example", "--log-requests"
    with running_server(bundle, *flags, first=PAINTING.format(gate=str(gate))) as running:
        yield running


@pytest.fixture
def url(server):
    wait_until(lambda: metric(client_of(server[1]), "mirrors") == 0)
    return server[1]


def opened(url, **options):
    address = url.replace("http", "ws") + "/mirror"
    return connect(address, proxy=None, open_timeout=PATIENCE, ping_interval=None, **options)


def ask(mirror, message=None):
    if message is not None:
        mirror.send(json.dumps(message) if isinstance(message, dict) else message)
    answer = mirror.recv(PATIENCE)
    if isinstance(answer, str):
        return json.loads(answer)
    head, _, jpeg = answer.partition(b"\n")
    pixels = np.asarray(Image.open(io.BytesIO(jpeg)))
    return json.loads(head) | {"top": tuple(pixels[8, 8]), "level": pixels[-8, 8, 0]}


def frame(level=0, size=(64, 64)):
    return encoded(Image.new("RGB", size, (level,) * 3), "JPEG")


def close_code(mirror):
    with pytest.raises(ConnectionClosed):
        mirror.recv(PATIENCE)
    return mirror.close_code


def like(colour):
    return pytest.approx(colour, abs=4)


def test_each_mirror_gets_its_own_frames_in_its_own_garment_and_a_third_is_busy(url):
    own = {"garment": base64.b64encode(encoded(shirt(RED))).decode()}
    with opened(url) as first, opened(url) as second:
        assert ask(first, {"garment_id": "blue"}) == {"change": 1, "garment_id": "blue"}
        assert ask(second, own) == {"change": 1, "garment_id": None}
        for number in range(1, 9):
            first.send(frame(10 * number))
            second.send(frame(255 - 10 * number))
            one, other = ask(first), ask(second)
            assert (one["frame"], one["level"], one["top"]) == (number, 10 * number, like(BLUE))
            assert (other["level"], other["top"]) == (255 - 10 * number, like(RED))
        with opened(url) as third:
            assert (ask(third)["code"], close_code(third)) == ("busy", 1013)
        assert metric(client_of(url), "mirrors") == 2
        ask(first, own)
        assert ask(first, frame())["top"] == like(RED)


def test_what_is_refused_is_told_and_the_mirror_goes_on(url, server):
    with opened(url) as mirror:
        assert ask(mirror, frame())["code"] == "bad_field"
        ask(mirror, {"garment_id": "blue"})
        for message, code in [
            ({"garment_id": "secret"}, "no_such_garment"),
            ({"garment_id": "torn"}, "garment_unusable"),
            ({"garment": "secret"}, "bad_field"),
            ({"garment_id": "blue", "garmet": ""}, "bad_field"),
            ({}, "bad_field"),
            ("[secret", "bad_field"),
            (b"", "unreadable_photo"),
            (encoded(scene()), "unreadable_photo"),
            (encoded(scene(), "JPEG")[:900], "unreadable_photo"),
            (frame(size=(8, 1921)), "frame_too_large"),
            (frame().ljust(2_000_001), "frame_too_large"),
        ]:
            answer = ask(mirror, message)
            assert answer["code"] == code
            assert ("frame" if isinstance(message, bytes) else "change") in answer
        assert ask(mirror, frame())["top"] == like(BLUE)
        with pytest.raises(ConnectionClosed):
            ask(mirror, bytes(8_000_001))
    wait_until(lambda: metric(client_of(url), "mirrors") == 0)
    wait_until(lambda: re.search(r'"/mirror", "code": "closed".*101', "".join(server[0].printed)))
    assert "secret" not in "".join(server[0].printed)


def test_the_newest_frame_wins_and_a_stuck_mirror_holds_up_no_photo(url, gate):
    client, dropped = client_of(url), 'mirror_frames_total{outcome="dropped"}'
    with opened(url) as mirror:
        ask(mirror, {"garment_id": "blue"})
        before = metric(client, dropped)
        gate.touch()
        mirror.send(frame(1))
        wait_until(gate.with_suffix(".reached").exists)
        for level in range(2, 21):
            mirror.send(frame(level))
        wait_until(lambda: metric(client, dropped) == before + 18)
        photos = {"person": encoded(scene()), "garment": encoded(shirt())}
        assert client.post("/tryon", files=photos).status_code == 200
        gate.unlink()
        first = ask(mirror)["level"]  # Even a dressed frame may be overtaken.
        assert first == 20 or (first, ask(mirror)["level"]) == (1, 20)


def deaf_mirror(url):
    """A client that sends, but reads nothing, as if its link were very slow."""
    line = socket.create_connection((urlsplit(url).hostname, urlsplit(url).port), PATIENCE)
    client = ClientProtocol(parse_uri(url.replace("http", "ws") + "/mirror"))
    client.send_request(client.connect())
    line.sendall(b"".join(client.data_to_send()))
    while client.state is not State.OPEN:
        client.receive_data(line.recv(1))

    def send(message):
        (client.send_text if message.startswith(b"{") else client.send_binary)(message)
        line.sendall(b"".join(client.data_to_send()))

    send(b'{"garment_id": "blue"}')
    return line, send


def test_only_two_pictures_are_ever_on_their_way(url):
    client, (line, send) = client_of(url), deaf_mirror(url)

    def count(outcome):
        return metric(client, f'mirror_frames_total{{outcome="{outcome}"}}')

    with line:
        dressed = count("dressed")
        wait_until(lambda: send(frame()) or count("dressed") >= dressed + 2)
        dropped = count("dropped")
        wait_until(lambda: send(frame()) or count("dropped") >= dropped + 20)
        assert count("dressed") == dressed + 2


def test_pages_of_other_sites_are_turned_away(url):
    proxied = {"X-Forwarded-Host": "room.example"}
    for origin, headers in [
        (url, {}),
        ("https://shop.example", {}),
        ("https://room.example", proxied),
    ]:
        wait_until(lambda: metric(client_of(url), "mirrors") == 0)
        with opened(url, origin=origin, additional_headers=headers) as mirror:
            assert "code" not in ask(mirror, {"garment_id": "blue"})
    for origin in ("https://other.example", "http://127.0.0.1:1", "null", "http://["):
        with pytest.raises(InvalidStatus, match="403"), opened(url, origin=origin):
            pass


def test_a_bundle_that_cannot_find_a_person_has_no_mirror_and_a_silent_one_is_closed(
    bundle, monkeypatch
):
    with TryOn.load(bundle) as model, TestClient(create_app(model)) as client:
        assert client.get("/healthz").json()["mirrors"] == 0
        with client.websocket_connect("/mirror") as mirror:
            assert mirror.receive_json()["code"] == "no_mirror"
        monkeypatch.setattr(TryOn, "can_stream", True)
        monkeypatch.setattr("metafit.serve.mirrors.IDLE_SECONDS", 0.1)
        with client.websocket_connect("/mirror") as mirror:
            assert mirror.receive_json()["code"] == "idle"


def test_an_open_mirror_outlasts_sighup_and_does_not_hold_up_sigterm(url, server):
    """The last test here, since it ends the server."""
    process, (line, send) = server[0], deaf_mirror(url)
    with (
        opened(url) as mirror,
        line,
        socket.create_connection(line.getpeername(), PATIENCE) as mute,
    ):
        ask(mirror, {"garment_id": "blue"})
        assert mute.recv(1) == b""  # So the time for headers has passed, and spared the mirror.
        ask(mirror, frame())
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: ask(mirror, frame()) and "now serving" in "".join(process.printed))
        assert ask(mirror, frame())["top"] == like(BLUE)
        send(frame())
        process.terminate()
        assert close_code(mirror) == 1012
        assert process.wait(PATIENCE) == 0
    assert "Traceback" not in "".join(process.printed)
