"""The page with the built-in model and the pose networks. Chromium's camera plays a drawn clip."""

import base64
import io

import cv2
import numpy as np
import pytest
from browsing import chromium, fault, in_view, pick, saved, tiles, visiting
from drawn_photos import shirt, shirt_mask
from firefox import firefox
from PIL import Image, ImageOps
from playwright.sync_api import expect
from serving import client_of, metric, running_server, wait_until
from support import lacking
from websockets.sync.client import connect

from metafit.building.build import build_bundle
from metafit.building.options import BuildOptions
from metafit.errors import CheckpointError
from tools.drawing import poster

pytestmark = pytest.mark.slow

RED, GREEN, BLUE = (220, 20, 20), (20, 200, 20), (20, 20, 220)
NOTING = """
    const ask = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
    [window.tracks, window.sockets] = [[], []];
    navigator.mediaDevices.getUserMedia = async (wishes) => {
        const camera = await ask(wishes);
        tracks.push(...camera.getTracks());
        return camera;
    };
    window.WebSocket = class extends WebSocket {
        constructor(address) { sockets.push(super(address)); }
    };
"""


@pytest.fixture(scope="module")
def built_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / "bundle"
    try:
        build_bundle(BuildOptions(folder, target="cpu", pose=None))
    except CheckpointError:
        lacking("a package index with mediapipe")
    return folder


@pytest.fixture(scope="module")
def url(built_in, tmp_path_factory):
    catalog, halves = tmp_path_factory.mktemp("catalog"), shirt(RED, scale=2)
    halves.paste(shirt(BLUE, scale=2).crop((192, 0, 384, 512)), (192, 0))
    for name, top in {"halves": halves, "green": shirt(GREEN, scale=2)}.items():
        top.save(catalog / f"{name}.png")
        shirt_mask(2).save(catalog / f"{name}_mask.png")
    with running_server(built_in, "--catalog", catalog, "--mirrors=1") as (server, url):
        yield url
    assert server.printed == []


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """In its clip the figure sways for four seconds, and is gone for two."""
    frames = [np.asarray(frame) for frame in poster.swaying(20)] * 2
    frames += [np.full_like(frames[0], 200)] * 20
    with (clip := tmp_path_factory.mktemp("camera") / "clip.y4m").open("wb") as file:
        file.write(b"YUV4MPEG2 W%d H%d F10:1 Ip A1:1 C420jpeg\n" % frames[0].shape[1::-1])
        for frame in frames:
            file.write(b"FRAME\n" + cv2.cvtColor(frame, cv2.COLOR_RGB2YUV_I420).tobytes())
    camera = "--use-fake-device-for-media-stream", f"--use-file-for-fake-video-capture={clip}"
    with chromium(*camera) as browser:
        yield browser


@pytest.fixture
def page(browser, url):
    wait_until(lambda: metric(client_of(url), "mirrors") == 0)
    with visiting(browser, url, permissions=["camera"]) as page:
        page.evaluate(f"() => {{ {NOTING} }}")
        expect(tiles(page)).to_have_count(2)
        yield page


def go_live(page):
    page.get_by_role("button", name="Live").click()
    expect(page.get_by_label("Your camera")).to_be_visible()


def cameras(page):
    return page.evaluate("tracks.map((track) => track.readyState)")


def place_of(colour, picture):
    """How far across the picture a large patch of this colour lies, from 0 to 1, or None."""
    is_like = np.abs(np.asarray(picture.convert("RGB"), int) - colour).max(2) < 70
    return is_like.nonzero()[1].mean() / picture.width if is_like.mean() > 0.01 else None


def reflection_with(page, colour):
    """Wait until the mirror shows this colour, and give that picture."""
    seen = []

    def shows_it():
        address = page.locator("#reflection").evaluate("canvas => canvas.toDataURL('image/jpeg')")
        if content := base64.b64decode(address.partition(",")[2]):
            seen[:] = [Image.open(io.BytesIO(content))]
        return content and place_of(colour, seen[0])

    wait_until(shows_it)
    return seen[0]


def test_the_shopper_is_mirrored_dressed_changed_advised_and_let_go(page, url):
    go_live(page)
    expect(page.locator("#caption")).to_have_text("Now pick a top.")
    assert page.evaluate("sockets.length") == 0
    pick(page, "halves")
    shown = reflection_with(page, RED)
    assert 0.2 < place_of(RED, shown) < place_of(BLUE, shown) < 0.8  # as in the garment's photo
    plain = next(poster.swaying(1)).convert("L")
    room = [
        np.asarray(each.resize((40, 48)), int)[:, :6]
        for each in (shown.convert("L"), plain, ImageOps.mirror(plain))
    ]
    assert np.abs(room[0] - room[2]).mean() < np.abs(room[0] - room[1]).mean() / 2

    pick(page, "green")
    assert not place_of(RED, reflection_with(page, GREEN))
    expect(page.locator("#caption")).to_have_text("green")
    name, content = saved(page)
    assert name.startswith("tryon-green-")
    assert Image.open(io.BytesIO(content)).size == shown.size
    expect(page.get_by_role("status")).to_contain_text("Step into view")

    page.evaluate("sockets[0].close()")
    wait_until(lambda: page.evaluate("sockets.length") > 1)
    expect(page.get_by_label("You in the mirror")).to_be_visible()
    reflection_with(page, GREEN)

    assert cameras(page) == ["live"]
    in_view(stop := page.get_by_role("button", name="Stop"))
    stop.click()
    assert cameras(page) == ["ended"]
    wait_until(lambda: metric(client_of(url), "mirrors") == 0)
    assert metric(client_of(url), "people_bytes") == 0


def test_a_busy_mirror_is_waited_for_and_the_camera_stops_with_the_tab(page, url):
    with connect(url.replace("http", "ws") + "/mirror", proxy=None):
        wait_until(lambda: metric(client_of(url), "mirrors") == 1)
        pick(page, "green")
        go_live(page)
        expect(page.get_by_role("status")).to_contain_text("All mirrors are busy")
    expect(page.get_by_label("You in the mirror")).to_be_visible()
    page.evaluate("""() => {
        Object.defineProperty(document, "hidden", { value: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }""")
    assert cameras(page) == ["ended"]
    go_live(page)
    page.evaluate("dispatchEvent(new Event('pagehide'))")
    assert cameras(page) == ["ended"] * 2
    page.evaluate("() => { live.click(); live.click(); }")  # stopped before the camera has started
    wait_until(lambda: cameras(page) == ["ended"] * 3)


def test_a_camera_that_cannot_be_had_is_explained(browser, url):
    with visiting(browser, url, permissions=[]) as page:
        page.get_by_role("button", name="Live").click()
        fault(page, "person", "The camera is blocked")
        page.evaluate("""() => {
            const error = new DOMException("", "NotFoundError");
            navigator.mediaDevices.getUserMedia = () => Promise.reject(error);
        }""")
        page.get_by_role("button", name="Try again").click()
        fault(page, "person", "could not find a camera")
    with visiting(browser, url.replace("127.0.0.1", "shop.test")) as page:
        page.get_by_role("button", name="Live").click()
        fault(page, "person", "starts with https")


def test_the_main_path_in_firefox(url, customer, tmp_path):
    Image.open(customer).resize((2000, 3000)).save(large := tmp_path / "me.bmp")
    with firefox(tmp_path) as browser:
        browser.goto(url)
        browser.click("[data-id=green]")
        browser.choose("#person", large)
        browser.wait_for("after.naturalHeight === 2048 && caption.textContent === 'green'")
        pixels = browser.run("""{
            const context = new OffscreenCanvas(100, 150).getContext("2d");
            context.drawImage(after, 0, 0, 100, 150);
            context.getImageData(52, 45, 1, 1).data.slice(0, 3).join();
        }""")
        assert [int(level) for level in pixels.split(",")] == pytest.approx(GREEN, abs=60)
        browser.click("#live")
        browser.wait_for("!reflection.hidden && /Step into view/.test(notice.textContent)")
        browser.click("#stop")
        browser.wait_for("!after.hidden && !video.srcObject")
        browser.click("#remove")
        wait_until(lambda: metric(client_of(url), "people_bytes") == 0)
