import http.client
import socket
import time
from urllib.parse import urlsplit

import httpx
import pytest
from drawn_photos import encoded, scene, shirt
from serving import PATIENCE, running_server

from metafit.cli.serve import main

PHOTOS = {"person": ("secret-name.png", encoded(scene())), "garment": encoded(shirt())}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def refuses_connections(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) != 0


def test_a_full_queue_gets_503_and_sigterm_finishes_what_was_accepted(bundle):
    with running_server(bundle, "--queue", "1") as (process, url):
        address = urlsplit(url).hostname, urlsplit(url).port
        assert address[0] == "127.0.0.1"
        # A connection for each request: the server may close an idle one just as it is reused.
        client = httpx.Client(
            base_url=url, headers={"Connection": "close"}, trust_env=False, timeout=PATIENCE
        )
        form = {"Content-Type": "multipart/form-data; boundary=b"}
        assert client.post("/tryon", content=b"--b\r\n secret", headers=form).status_code == 400

        request = httpx.Request("POST", url, files=PHOTOS)
        body, slow = request.read(), http.client.HTTPConnection(*address, PATIENCE)
        slow.request("POST", "/tryon", body[:100], dict(request.headers))
        wait_until(lambda: "metafit_in_flight 1.0" in client.get("/metrics").text)
        refused = client.post("/tryon")  # with no body: it is refused before that is looked at
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")

        process.terminate()
        wait_until(lambda: refuses_connections(address))
        slow.send(body[100:])
        response = slow.getresponse()
        assert (response.status, response.read()[1:4]) == (200, b"PNG")
        assert process.wait(PATIENCE) == 0
        assert process.stderr.read() == ""


def test_a_port_in_use_is_one_line(bundle, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["--engine", str(bundle), "--port", str(taken.getsockname()[1])]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "cannot listen on 127.0.0.1" in line


@pytest.mark.parametrize("name", ["", "missing"])
def test_a_catalogue_without_garments_is_refused(bundle, tmp_path, name, capsys):
    assert main(["--engine", str(bundle), "--catalog", str(tmp_path / name)]) == 1
    assert str(tmp_path) in capsys.readouterr().err
