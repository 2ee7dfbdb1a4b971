import asyncio

import httpx
import pytest
from fastapi import FastAPI, Request

from metafit.serve import uploads


@pytest.fixture
def crowd(monkeypatch):
    """`crowd(scene)` runs `scene(send, held, release)` against a route that holds large uploads."""
    monkeypatch.setattr(uploads, "FREE_BYTES", 1000)
    monkeypatch.setattr(uploads, "SHARED_BYTES", 12_000)
    monkeypatch.setattr(uploads, "HURRIED_SECONDS", 0.2)
    monkeypatch.setattr(uploads, "SILENT_SECONDS", 999)
    app, room, held, release = FastAPI(), uploads.Uploads(20_000), [], asyncio.Event()

    @app.post("/")
    async def hold(request: Request):
        async with room.reading(request, ["person"]) as upload:
            if len(upload.file("person")) > 1000:
                held.append(upload)
                await release.wait()

    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")

    async def send(size, stall=0):
        form = client.build_request("POST", "/", files={"person": bytes(size)})

        async def pieces():
            yield form.read()[:-9]
            await asyncio.sleep(stall)
            yield form.read()[-9:]

        return (await client.post("/", content=pieces(), headers=form.headers)).status_code

    return lambda scene: asyncio.run(asyncio.wait_for(scene(send, held, release), 30))


def test_large_uploads_take_turns_and_small_ones_pass(crowd):
    async def scene(send, held, release):
        large = asyncio.gather(*(send(5000) for _ in range(5)))
        for _ in range(20):
            assert await send(10) == 200
            await asyncio.sleep(0.02)
        assert 1 <= len(held) <= 2
        release.set()
        assert await large == [200] * 5

    crowd(scene)


def test_one_that_stalls_gives_its_room_to_those_that_wait(crowd):
    async def scene(send, _, release):
        release.set()
        assert await asyncio.gather(send(11_000, stall=999), send(5000)) == [408, 200]

    crowd(scene)


def test_an_upload_earns_time_with_its_bytes(crowd, monkeypatch):
    monkeypatch.setattr(uploads, "UPLOAD_SECONDS", 0.05)

    async def scene(send, _, release):
        release.set()
        for rate, status in [(1, 200), (10**9, 408)]:
            monkeypatch.setattr(uploads, "SLOWEST_BYTES_PER_SECOND", rate)
            assert await send(5000, stall=0.2 if status == 200 else 999) == status

    crowd(scene)
