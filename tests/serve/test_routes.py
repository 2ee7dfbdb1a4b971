import io
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from drawn_photos import encoded, scene, shirt, shirt_mask
from fastapi.testclient import TestClient
from overflowing import FLAT, WHOLE, overflowing
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from serving import HOSTILE_ID, make_catalog, wait_until

from metafit import TryOn
from metafit.cli.run import main as run
from metafit.errors import InputError
from metafit.pipelines.protocol import Prepared
from metafit.serve.app import create_app
from metafit.serve.batcher import Batcher
from metafit.serve.service import Limits

PHOTOS = {"person": encoded(scene(), "JPEG"), "garment": encoded(shirt())}


@pytest.fixture(scope="module")
def model(build):
    with TryOn.load(build("pfafn", backend="onnxruntime", max_batch=3)) as model:
        yield model


@pytest.fixture
def client(model, tmp_path_factory):
    catalog = make_catalog(tmp_path_factory.mktemp("catalog"))
    with TestClient(create_app(model, catalog, Limits(upload_bytes=4_000_000))) as client:
        yield client


def picture(response):
    assert response.status_code == 200, response.text
    return Image.open(io.BytesIO(response.content))


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_the_pixels_are_those_of_metafit_run(client, model, tmp_path):
    files = PHOTOS | {"mask": encoded(shirt_mask().rotate(5))}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    flags = [f"--{name}={tmp_path / name}" for name in files]
    assert run([f"--engine={model.bundle.folder}", *flags, f"-o{tmp_path / 'out.png'}"]) == 0
    served = picture(client.post("/tryon", files=files))
    assert np.array_equal(served, Image.open(tmp_path / "out.png"))
    assert not np.array_equal(served, picture(client.post("/tryon", files=PHOTOS)))


@pytest.mark.parametrize(
    ("request_options", "expected"),
    [
        ({}, "PNG"),
        ({"data": {"format": "JPG"}}, "JPEG"),
        ({"params": {"format": "webp"}}, "WEBP"),
        ({"headers": {"Accept": "image/jpeg"}}, "JPEG"),
    ],
)
def test_formats(client, request_options, expected):
    response = client.post("/tryon", files=PHOTOS, **request_options)
    assert picture(response).format == expected
    assert response.headers["content-type"] == f"image/{expected.lower()}"


def test_the_catalogue_is_listed_shown_and_worn(client, model):
    listed = client.get("/garments").json()["garments"]
    assert [garment["id"] for garment in listed] == [HOSTILE_ID, "blue"]
    assert picture(client.get(listed[0]["picture"])).format == "JPEG"
    for query, garments, total, more in [
        ({"offset": 1, "limit": 1}, listed[1:], 2, False),
        ({"limit": 1}, listed[:1], 2, True),
        ({"after": HOSTILE_ID}, listed[1:], 2, False),
        ({"search": "UE bl"}, listed[1:], 1, False),
    ]:
        page = client.get("/garments", params=query).json()
        assert (page["garments"], page["total"], page["more"]) == (garments, total, more)
    worn = client.post("/tryon", files={"person": PHOTOS["person"]}, data={"garment_id": "blue"})
    expected = model(PHOTOS["person"], shirt((20, 60, 160)), shirt_mask())
    assert np.array_equal(picture(worn), expected)


def test_every_garment_gets_an_id_of_its_own(model, tmp_path):
    for name in (b"bl\xe5.png", b"twin.png", b"twin.jpg", b"ski_mask.png"):
        shirt().save(tmp_path / os.fsdecode(name))
    with TestClient(create_app(model, tmp_path)) as client:
        listed = client.get("/garments").json()["garments"]
        assert [garment["id"] for garment in listed] == [
            "bl\\xe5",
            "ski_mask",
            "twin.jpg",
            "twin.png",
        ]
        assert all(picture(client.get(garment["picture"])) for garment in listed)


def offered(client, **query):
    return [garment["id"] for garment in client.get("/garments", params=query).json()["garments"]]


def test_an_id_stays_with_its_file_whatever_comes_beside_it(model, tmp_path):
    def worn(name):
        return picture(client.post("/tryon", files=PERSON, data={"garment_id": name})).tobytes()

    shirt("red").save(tmp_path / "a.jpg")
    with TestClient(create_app(model, tmp_path)) as client:
        red = worn("a")
        shirt("blue").save(tmp_path / "a.jpeg")
        assert offered(client) == ["a", "a.jpeg"]
        assert worn("a") == worn("a.jpg") == red != worn("a.jpeg")
        (tmp_path / "a.jpg").unlink()
        assert offered(client) == ["a.jpeg"]
        assert worn("a") == worn("a.jpeg")


def test_names_are_sorted_and_searched_as_a_shopper_expects(model, tmp_path):
    names = ["anorak", "Cafe\u0301", "Écru", "Søren", "T-shirt", "tank top", "tartan_knit"]
    names += ["top 2", "Top 10", "Zip"]
    for name in names:
        shirt().save(tmp_path / f"{name}.png")
    with TestClient(create_app(model, tmp_path)) as client:
        wait_until(lambda: offered(client) == names)
        assert [offered(client, after=name, limit=1)[0] for name in names[:-1]] == names[1:]
        searches = {"cafe": 1, "CAFÉ": 1, "ecru": 2, "soren": 3, "tshirt": 4, "t shirt": 4}
        searches |= {"tank-top": 5, "tanktop": 5, "tank": 5, "knit, tartan": 6, "(zip": 9}
        for search, index in searches.items():
            assert offered(client, search=search) == [names[index]]


def test_only_what_is_on_offer_is_shown_and_without_its_metadata(model, tmp_path):
    exif = Image.Exif()
    exif[0x010E] = "secret"
    shirt().save(tmp_path / "tee.jpg", comment="secret", exif=exif, xmp=b"secret")
    scene().save(tmp_path / "staff.jpg")
    client = TestClient(create_app(model, tmp_path))  # not started, so nothing is checked yet
    assert client.get("/garments/staff").json()["code"] == "garment_unusable"
    own = {"garment": (tmp_path / "tee.jpg").read_bytes()}
    for shown in (client.get("/garments/tee"), client.post("/preview", files=own)):
        assert picture(shown)
        assert b"secret" not in shown.content
    scene().save(tmp_path / "tee.jpg")
    assert client.get("/garments/tee").json()["code"] == "garment_unusable"


PERSON = {"person": PHOTOS["person"]}
MULTIPART = {"content-type": "multipart/form-data; boundary=b"}
REFUSED = [
    ({"files": PHOTOS | {"person": b"text"}}, 422, "unreadable_photo", "person photo"),
    ({"files": PHOTOS | {"garment": PHOTOS["garment"][:200]}}, 422, "unreadable_photo", "garment"),
    ({"files": PHOTOS | {"garment": encoded(scene())}}, 422, "no_garment", "give a mask with it"),
    ({"files": PHOTOS | {"mask": b""}}, 422, "unreadable_photo", "mask"),
    ({"files": PERSON}, 422, "bad_field", "either garment or garment_id"),
    ({"files": PHOTOS, "data": {"garment_id": "blue"}}, 422, "bad_field", "either garment or"),
    ({"files": PHOTOS, "data": {"person_id": "a"}}, 422, "bad_field", "either person or"),
    ({"files": {"garment": PHOTOS["garment"]}}, 422, "bad_field", "person is missing"),
    ({"files": PHOTOS | {"edge": b"x"}}, 422, "bad_field", "unknown field 'edge'"),
    ({"files": [*PHOTOS.items(), ("person", b"x")]}, 422, "bad_field", "person was given twice"),
    ({"files": PHOTOS, "data": {"format": "gif"}}, 422, "bad_field", "format must be"),
    ({"files": PHOTOS, "data": {"mode": "lower"}}, 422, "bad_mode", "is upper"),
    ({"files": PERSON, "data": {"garment": "blue.png"}}, 422, "bad_field", "URLs are not read"),
    ({"files": PERSON, "data": {"garment_id": "../catalog0/blue.png"}}, 404, "no_such_garment", ""),
    ({"files": PERSON, "data": {"garment_id": "torn"}}, 422, "garment_unusable", "garment torn"),
    ({"files": PHOTOS | {"person": bytes(4_000_000)}}, 413, "upload_too_large", "server's 4 MB"),
    ({"content": iter([bytes(4_000_001)]), "headers": MULTIPART}, 413, "upload_too_large", "4 MB"),
    ({"content": b"nonsense", "headers": MULTIPART}, 400, "bad_form", "cannot be read"),
    ({"content": b"--b\r\n", "headers": MULTIPART}, 400, "bad_form", "boundary is missing"),
    ({"json": {"person": "me.jpg"}}, 415, "bad_form", "multipart/form-data"),
]


@pytest.mark.parametrize(("request_options", "status", "code", "cause"), REFUSED)
def test_a_bad_request_is_told_why(client, request_options, status, code, cause, tmp_path_factory):
    response = client.post("/tryon", **request_options)
    assert (response.status_code, response.json()["code"]) == (status, code)
    assert response.headers["metafit-model"].startswith("pfafn/fp32/")
    assert cause in response.json()["detail"]
    assert str(tmp_path_factory.getbasetemp()) not in response.text
    assert metrics(client)["metafit_requests_total", str(status)] == 1
    assert metrics(client)["metafit_in_flight",] == 0


def test_a_large_photo_never_touches_the_disk(client, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    noise = np.random.default_rng(0).integers(0, 256, (1024, 768, 3), np.uint8)
    photo = encoded(Image.fromarray(noise), compress_level=0)
    assert len(photo) > 2**21
    assert picture(client.post("/tryon", files=PHOTOS | {"person": photo}))


def test_a_garments_encoding_is_reused_and_nothing_of_a_person_outlives_the_request(client, model):
    model.encodings.clear()
    before = metrics(client)
    for route in ("/tryon", "/trace", "/tryon"):
        assert client.post(route, files=PHOTOS).status_code == 200
    after = metrics(client)
    hits, misses = (("metafit_cache_" + name + "_total",) for name in ("hits", "misses"))
    assert (after[hits] - before[hits], after[misses] - before[misses]) == (2, 4)
    assert after["metafit_cache_bytes",] == model.bundle.network.encoding_bytes("garment")


def test_concurrent_good_and_bad_requests_each_get_their_own_answer(client, model):
    people = [b"broken" if seed % 3 == 0 else encoded(scene(seed)) for seed in range(24)]
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(lambda p: client.post("/tryon", files=PHOTOS | {"person": p}), people)
    for person, response in zip(people, responses, strict=True):
        if person == b"broken":
            assert response.status_code == 422
        else:
            assert np.array_equal(picture(response), model(person, PHOTOS["garment"]))


def test_waiting_jobs_form_batches_and_a_failing_one_fails_alone(model):
    sizes, busy, release = [], threading.Event(), threading.Event()

    def on_batch(size, _):
        sizes.append(size)
        busy.set()
        release.wait()

    batcher = Batcher(model, on_batch)
    garment = model.prepare_garment(shirt())
    people = [model.prepare_person(scene(seed)) for seed in range(7)]
    people[5] = Prepared({"person_pixels": np.zeros((8, 8, 3), np.uint8)}, "person", None)
    futures = [batcher.submit((people[0], garment))]
    busy.wait()
    futures += [batcher.submit((person, garment)) for person in people[1:]]
    release.set()
    batcher.close()
    assert sizes == [1, 3, 3]
    with pytest.raises(InputError, match="another kind or size"):
        futures[5].result().result()
    assert np.array_equal(futures[6].result().result(), model(people[6], garment))


def test_a_pair_that_overflows_is_told_so_and_the_next_is_served(bundle, tmp_path):
    spoiled = overflowing(bundle, tmp_path / "bundle", "generate", -1)
    bad = {"person": encoded(FLAT), "garment": encoded(FLAT), "mask": encoded(WHOLE)}
    with TryOn.load(spoiled, fit="stretch") as model, TestClient(create_app(model)) as client:
        for route in ("/tryon", "/trace"):
            response = client.post(route, files=bad)
            assert response.status_code == 500
            assert "NaN or infinity" in response.json()["detail"]
            assert client.post(route, files=PHOTOS).status_code == 200


def test_health_and_documentation(client):
    assert client.get("/healthz").json()["max_batch"] == 3
    body = client.get("/openapi.json").json()["paths"]["/tryon"]["post"]["requestBody"]
    assert "mask" in body["content"]["multipart/form-data"]["schema"]["properties"]
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    assert {"Error", "Garments", "Health", "KeptPerson", "Traced"} <= schemas.keys()
    assert all(x["description"] for each in schemas.values() for x in each["properties"].values())
    documentation = client.get("/docs").text
    assert "swagger" in documentation
    assert "https://" not in documentation
    assert (
        "access-control-allow-origin"
        not in client.get("/healthz", headers={"Origin": "https://shop.example"}).headers
    )
    assert [client.get(path).json()["code"] for path in ("/nothing", "/garments?limit=0")] == [
        "not_found",
        "bad_field",
    ]


def test_the_catalogue_follows_its_folder(model, tmp_path, caplog):
    with TestClient(create_app(model, tmp_path)) as client:

        def worn(name):
            return client.post("/tryon", files=PERSON, data={"garment_id": name})

        assert (offered(client), worn("tee").status_code) == ([], 404)
        tags = set()
        for colour in ("red", "blue"):  # As a BMP, its size stays the same.
            shirt(colour).save(tmp_path / "tee.bmp")
            os.utime(tmp_path / "tee.bmp", (0, 0))
            assert np.array_equal(picture(worn("tee")), model(PHOTOS["person"], shirt(colour)))
            tags.add(client.get("/garments/tee").headers["etag"])
        assert sorted(
            client.get("/garments/tee", headers={"If-None-Match": tag}).status_code for tag in tags
        ) == [200, 304]
        (mask := shirt_mask().rotate(5)).save(tmp_path / "tee_mask.png")
        assert np.array_equal(picture(worn("tee")), model(PHOTOS["person"], shirt("blue"), mask))

        (tmp_path / "new.jpg").write_bytes(b"half a phot")
        wait_until(lambda: "not offering" in caplog.text)  # unasked
        assert offered(client) == ["tee"]
        assert metrics(client)["metafit_garments", "unusable"] == 1
        shirt().save(tmp_path / "new.jpg")
        mask.save(tmp_path / "tee-mask.png")  # Of two masks, neither is taken.
        assert (offered(client), worn("tee").json()["code"]) == (["new"], "garment_unusable")
        (tmp_path / "new.jpg").unlink()
        assert (offered(client), worn("new").status_code) == ([], 404)
        (tmp_path / "tee.bmp").unlink()
        assert offered(client) == []  # Its masks are no garments.
        (tmp_path / "test_clothes").mkdir()
        shirt().save(tmp_path / "test_clothes/top.png")
        assert (worn("top").status_code, offered(client)) == (200, ["top"])


def test_a_page_ends_before_the_first_garment_that_is_yet_to_be_checked(
    model, tmp_path, monkeypatch
):
    for name in "abc":
        shirt().save(tmp_path / f"{name}.png")
    client = TestClient(create_app(model, tmp_path))  # not started, so nothing checks unasked
    assert [client.get(f"/garments?search={name}").json()["total"] for name in "ac"] == [1, 1]
    monkeypatch.setattr("metafit.serve.catalog._PAGE_SECONDS", 0)
    page = client.get("/garments").json()
    assert ([each["id"] for each in page["garments"]], page["more"], page["checking"]) == (
        ["a"],
        True,
        1,
    )


def add_person(client, seed=0):
    return client.post("/people", files={"person": encoded(scene(seed))}).json()["id"]


def test_one_upload_serves_many_garments_until_it_is_deleted(client, model):
    model.encodings.clear()
    me, twin = add_person(client), add_person(client)
    assert me != twin
    assert len(me) >= 32
    for garment in (shirt("red"), shirt("blue")):
        worn = client.post("/tryon", files={"garment": encoded(garment)}, data={"person_id": me})
        assert np.array_equal(picture(worn), model(scene(), garment))
    assert picture(client.get(f"/people/{me}")).size == picture(worn).size
    for name in (me, twin, me):
        assert client.delete(f"/people/{name}").status_code == 204
    gone = client.post("/tryon", files={"garment": PHOTOS["garment"]}, data={"person_id": me})
    assert (gone.status_code, gone.json()["code"], gone.json()["photo"]) == (
        404,
        "no_such_person",
        "person",
    )
    held = metrics(client)
    assert held["metafit_people_bytes",] == 0
    assert held["metafit_cache_bytes",] == 2 * model.bundle.network.encoding_bytes("garment")


def test_an_id_of_the_clients_own_can_be_deleted_before_its_photo_comes(client):
    def add(name):
        return client.post("/people", files=PERSON, data={"id": name}).json()

    assert add("a" * 32)["id"] == "a" * 32
    for name in "ab":
        assert client.delete(f"/people/{name * 32}").status_code == 204
    assert [add(name)["code"] for name in ("b" * 32, "short")] == ["id_used", "bad_field"]
    assert metrics(client)["metafit_people_bytes",] == 0
    assert add(add_person(client))["code"] == "id_used"


def test_people_lapse_by_age_and_by_the_budget(model):
    room = 2.5 * (len(encoded(scene())) + model.prepare_person(scene()).nbytes)
    with TestClient(create_app(model, limits=Limits(people_bytes=room))) as client:
        first, second = add_person(client), add_person(client)
        client.get(f"/people/{first}")
        ids = first, second, add_person(client)
        assert [client.get(f"/people/{name}").status_code for name in ids] == [200, 404, 200]
    with TestClient(create_app(model, limits=Limits(people_seconds=0.05))) as client:
        me = add_person(client)
        wait_until(lambda: metrics(client)["metafit_people_bytes",] == 0)
        assert client.get(f"/people/{me}").status_code == 404


def test_a_full_queue_gets_503_and_our_own_fault_a_code(model, monkeypatch):
    entered, release = threading.Event(), threading.Event()

    def failing(*_):
        entered.set()
        release.wait()
        raise RuntimeError("a secret")

    monkeypatch.setattr(model, "prepare_person", failing)
    with (
        TestClient(create_app(model, limits=Limits(queue=1))) as client,
        ThreadPoolExecutor() as pool,
    ):
        first = pool.submit(client.post, "/tryon", files=PHOTOS)
        entered.wait()
        refused = client.post("/tryon")  # with no body: it is refused before that is looked at
        release.set()
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert first.result().json()["code"] == "internal_error"
        assert "secret" not in first.result().text


def test_a_large_garments_thumbnail_keeps_its_shape(client):
    shown = picture(
        client.post("/preview", files={"garment": encoded(shirt().resize((1050, 1400)))})
    )
    assert shown.size == (288, 384)


@pytest.mark.slow
def test_by_default_a_customer_gets_their_own_photo_back(posed_bundle, customer):
    files = {"person": customer.read_bytes(), "garment": PHOTOS["garment"]}
    with TryOn.load(posed_bundle) as model, TestClient(create_app(model)) as client:
        expected = np.array(model(*files.values()))
        me = client.post("/people", files={"person": files["person"]}).json()["id"]
        by_id = client.post("/tryon", files={"garment": files["garment"]}, data={"person_id": me})
        assert np.array_equal(picture(by_id), expected)
        assert np.array_equal(picture(client.post("/tryon", files=files)), expected)
        assert client.post("/trace", files=files).json()["frame"][2] > model.size[1]
        assert client.post("/tryon", files=PHOTOS).json()["code"] == "no_person"
    changed = (expected != Image.open(customer)).any(2)
    assert 0.02 < changed.mean() < 0.5
