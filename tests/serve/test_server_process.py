import http.client
import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import takewhile
from urllib.parse import urlsplit

import httpx
import pytest
from drawn_photos import encoded, scene, shirt
from serving import PATIENCE, client_of, metric, running_server, wait_until

from metafit.cli.serve import main

PHOTOS = {"person": ("secret-name.png", encoded(scene())), "garment": encoded(shirt())}


def address_of(url):
    return urlsplit(url).hostname, urlsplit(url).port


def refuses_connections(url):
    with socket.socket() as probe:
        return probe.connect_ex(address_of(url)) != 0


def half_sent(url):
    request = httpx.Request("POST", url, files=PHOTOS)
    body, connection = request.read(), http.client.HTTPConnection(*address_of(url), PATIENCE)
    connection.request("POST", "/tryon", body[:100], dict(request.headers))
    return connection, body[100:]


def test_stalled_uploads_hold_up_neither_the_queue_nor_sigterm(bundle):
    patient = "from metafit.serve import uploads as u; u.UPLOAD_SECONDS = u.SILENT_SECONDS = 999"
    with running_server(bundle, "--queue=2", first=patient) as (process, url):
        assert address_of(url)[0] == "127.0.0.1"
        form, client = {"Content-Type": "multipart/form-data; boundary=b"}, client_of(url)
        assert client.post("/tryon", content=b"--b\r\n secret", headers=form).status_code == 400
        (slow, rest), *stalled = (half_sent(url) for _ in range(33))
        assert client.post("/tryon", files=PHOTOS).status_code == 200

        process.terminate()
        wait_until(lambda: refuses_connections(url))
        slow.send(rest)
        response = slow.getresponse()
        assert (response.status, response.read()[1:4]) == (200, b"PNG")
        assert {connection.getresponse().status for connection, _ in stalled} == {408}
        assert process.wait(PATIENCE) == 0
    assert process.printed == []


def test_a_large_photo_is_not_kept_for_a_client_that_has_left(bundle):
    # The padding arrives in one piece, which makes uvicorn stop reading.
    form = httpx.Request("POST", "/", files={"person": encoded(scene()).ljust(100_000)})
    with running_server(bundle, "--log-requests") as (process, url):
        for _ in range(4):
            connection = http.client.HTTPConnection(*address_of(url), PATIENCE)
            process.send_signal(signal.SIGSTOP)
            connection.request("POST", "/people", form.read(), dict(form.headers))
            connection.close()
            process.send_signal(signal.SIGCONT)
        wait_until(lambda: len(process.printed) == 4)
        assert metric(client_of(url), "people_bytes") == 0


def test_an_answer_that_is_never_read_does_not_hold_up_sigterm(bundle):
    with running_server(bundle) as (process, url), socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1000)
        deaf.connect(address_of(url))
        deaf.sendall(
            20 * b"GET /static-offline-docs/swagger-ui-bundle.js HTTP/1.1\r\nHost: a\r\n\r\n"
        )
        assert deaf.recv(12) == b"HTTP/1.1 200"
        assert client_of(url).get("/docs").status_code == 200
        process.terminate()
        assert process.wait(PATIENCE) == 0


@pytest.mark.parametrize(("seconds", "count"), [(1, 4), (999, 400)], ids=["in time", "for room"])
def test_connections_without_headers_are_dropped(bundle, seconds, count):
    first = f"from metafit.serve import process; process.HEADER_SECONDS = {seconds}\n"
    first += "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
    with running_server(bundle, first=first) as (process, url), ExitStack() as stack:
        sockets = []
        for start in [b"", b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"] * (count // 2):
            sockets.append(stack.enter_context(socket.create_connection(address_of(url), PATIENCE)))
            sockets[-1].sendall(start + b"GET /healthz HTTP/1.1\r\nHost")
        assert client_of(url).get("/page/room.js").status_code == 200
        for each in sockets[:4:2]:
            with suppress(ConnectionError):
                assert each.recv(1) == b""
        process.terminate()
        assert process.wait(PATIENCE) == 0
    assert process.printed == []


def test_sighup_swaps_the_model_under_load_and_keeps_it_if_the_new_one_fails(build, tmp_path):
    folder = tmp_path / "bundle"
    folder.symlink_to(build("pfafn"))
    with running_server(folder) as (process, url), ThreadPoolExecutor(3) as pool:
        client, running = client_of(url), [True]
        me = {"person_id": client.post("/people", files={"person": PHOTOS["person"]}).json()["id"]}

        def try_on():
            answer = client.post("/tryon", files={"garment": PHOTOS["garment"]}, data=me)
            return answer.status_code, answer.headers["metafit-model"], answer.content

        def reload(source, outcome):
            folder.unlink()
            folder.symlink_to(source)
            process.send_signal(signal.SIGHUP)
            wait_until(lambda: outcome in "".join(process.printed))
            return try_on()

        load = [
            pool.submit(set, takewhile(lambda _: running, iter(try_on, None))) for _ in range(3)
        ]
        try:
            spoiled = shutil.copytree(build("pfafn-lite"), tmp_path / "spoiled")
            manifest = json.loads((spoiled / "manifest.json").read_text())
            manifest["networks"]["tryon"]["probe_floor"] = 199
            (spoiled / "manifest.json").write_text(json.dumps(manifest))
            old, kept = try_on(), reload(spoiled, "still serving pfafn/fp32/")
            new = reload(build("pfafn-lite"), "now serving pfafn-lite/fp32/")
        finally:
            running.clear()
        assert old == kept
        assert (old[0], new[0], new[1]) == (200, 200, client.get("/healthz").json()["model"])
        assert new[2] != old[2]
        assert set().union(*(each.result() for each in load)) <= {old, new}


def test_origins_and_a_log_that_names_nobody(bundle):
    flags = "--allow-origin=HTTPS://Shop.example:443/", "--log-requests"
    with running_server(bundle, *flags) as (process, url):
        client = client_of(url)
        me = client.post("/people", files={"person": PHOTOS["person"]}).json()["id"]
        for origin, allowed in [("https://shop.example",) * 2, ("https://other.example", None)]:
            answer = client.get(f"/garments/secret-name?search={me}", headers={"Origin": origin})
            assert answer.headers.get("access-control-allow-origin") == allowed
        asking = {"Origin": "https://shop.example", "Access-Control-Request-Method": "DELETE"}
        assert client.options(f"/people/{me}", headers=asking).status_code == 200
        client.delete(f"/people/{me}")
        wait_until(lambda: len(process.printed) == 4)
    assert [
        (line["route"], line["status"], line["code"]) for line in map(json.loads, process.printed)
    ] == [
        ("/people", 200, None),
        *[("/garments/{garment_id}", 404, "no_such_garment")] * 2,
        ("/people/{person_id}", 204, None),
    ]
    assert not any(me in line or "secret" in line for line in process.printed)


def test_a_port_in_use_is_one_line(bundle, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main([f"--engine={bundle}", "--fit=pad", "--port", str(taken.getsockname()[1])]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "cannot listen on 127.0.0.1" in line


def test_a_catalogue_must_be_a_folder_and_an_origin_have_no_path(bundle, tmp_path, capsys):
    assert main(["--engine", str(bundle), "--catalog", str(tmp_path / "missing")]) == 1
    assert str(tmp_path) in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["--engine", str(bundle), "--allow-origin=https://shop.example/tops"])
