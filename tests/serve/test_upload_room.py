import asyncio

import httpx
import pytest
from fastapi import FastAPI, Request

from metafit.serve import uploads


@pytest.mark.parametrize(("chunked", "together"), [(False, 2), (True, 1)])
def test_large_uploads_take_turns_and_small_ones_pass(monkeypatch, chunked, together):
    monkeypatch.setattr(uploads, "SMALL_UPLOAD_BYTES", 1000)
    monkeypatch.setattr(uploads, "LARGE_UPLOADS_BYTES", 12_000)
    app, held, release = FastAPI(), [], asyncio.Event()

    @app.post("/")
    async def hold(request: Request):
        upload = await uploads.read_upload(request, 10_000)
        if len(upload.person) > 1000:
            held.append(upload)
            await release.wait()

    async def send(client, size, **data):
        form = client.build_request("POST", "/", files={"person": bytes(size)}, data=data)

        async def pieces():
            yield form.read()

        kind = {"content-type": form.headers["content-type"]}
        answer = await client.post("/", content=pieces() if chunked else form.read(), headers=kind)
        return answer.status_code

    async def crowd():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            assert [await send(client, 5000) for _ in range(3)] == [422] * 3  # these hold nothing
            large = asyncio.gather(*(send(client, 5000, garment_id="a") for _ in range(5)))
            for _ in range(20):
                assert await send(client, 10, garment_id="a") == 200
                await asyncio.sleep(0)
            assert len(held) == together
            release.set()
            assert await large == [200] * 5

    asyncio.run(asyncio.wait_for(crowd(), 30))
