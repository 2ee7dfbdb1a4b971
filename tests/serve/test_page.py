"""The page, in real Chromium, on a phone and on a desktop."""

import io
import re
import shutil
import signal

import numpy as np
import pillow_heif
import pytest
from drawn_photos import encoded, scene, shirt, shirt_mask
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from serving import HOSTILE_ID, PATIENCE, client_of, make_catalog, running_server, wait_until
from support import lacking

from metafit import TryOn
from metafit.serve.pictures import encode

expect.set_options(timeout=PATIENCE * 1000 / 3)

SCREENS = {
    "phone": {"viewport": {"width": 390, "height": 720}, "is_mobile": True, "has_touch": True},
    "desktop": {"viewport": {"width": 1280, "height": 800}},
}
FILLERS = 128


@pytest.fixture(scope="module")
def site(bundle, tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("google-chrome") or lacking("Chromium")
    catalog = make_catalog(tmp_path_factory.mktemp("catalog"))
    for number in range(FILLERS):
        shirt((number, 0, 0)).save(catalog / f"tee-{number:03}.png")
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with (
        running_server(bundle, "--catalog", catalog) as (server, url),
        sync_playwright() as playwright,
    ):
        wait_until(lambda: not client_of(url).get("/garments").json()["checking"])
        yield playwright.chromium.launch(executable_path=chromium, args=[offline]), url, server


@pytest.fixture(params=SCREENS)
def page(site, request):
    browser, url, _ = site
    context, requested, faults = (
        browser.new_context(**SCREENS[request.param], color_scheme="dark"),
        [],
        [],
    )
    context.set_default_timeout(PATIENCE * 1000 / 3)
    context.on("request", lambda request: requested.append(request.url))
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    # Playwright starts to intercept file choosers with the first listener, but does not wait for
    # that. Left to `expect_file_chooser`, a key press can overtake it.
    page.on("filechooser", lambda _: None)
    page.goto(url)
    expect(tiles(page)).to_have_count(60)
    page.requested, page.is_phone = requested, request.param == "phone"
    yield page
    context.close()
    assert not faults
    assert all(address.startswith((url, "blob:", "data:")) for address in requested)


def tiles(page):
    return page.locator("#rail [data-id]")


def give(page, role="Person", content=None):
    file = {"name": "a.png", "mimeType": "image/png", "buffer": content or encoded(scene())}
    page.get_by_label(f"{role} photo").set_input_files(file)


def pick(page, name="blue"):
    page.get_by_role("button", name=name, exact=True).click()


def result(page):
    return page.get_by_alt_text("The person wearing the garment")


def in_view(locator):
    """On the screen, and under nothing else."""
    expect(locator).to_be_in_viewport(ratio=0.98)
    assert locator.evaluate("""(shown) => {
        const { x, y, width, height } = shown.getBoundingClientRect();
        const onTop = document.elementFromPoint(x + width / 2, y + height / 2);
        return shown.parentElement.contains(onTop);
    }""")


def fault(page, place, words):
    expect(message := page.locator(f"#{place}-fault p")).to_contain_text(words)
    in_view(message)


def saved(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Save the picture").click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def test_one_upload_many_garments_each_in_view_and_saved_by_name(page, bundle):
    give(page)
    pick(page)
    name, content = saved(page)
    with TryOn.load(bundle) as model:
        assert content == encode(model(scene(), shirt((20, 60, 160)), shirt_mask()), "jpeg")
    assert re.fullmatch(r"tryon-blue-\d{6}\.jpg", name)

    held = []
    page.route("**/tryon", lambda route: held.append(route))
    pick(page, "tee-057")
    expect(page.get_by_role("status")).to_have_text("Working…")
    in_view(page.get_by_role("status"))
    expect(page.get_by_role("link", name="Save the picture")).to_be_hidden()
    page.unroute("**/tryon")
    pick(page, "tee-056")
    in_view(result(page))
    assert saved(page)[0].startswith("tryon-tee-056-")
    assert sum(address.endswith("/people") for address in page.requested) == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_before_and_after_the_camera_and_the_stages(page):
    give(page)
    pick(page)
    expect(page.get_by_role("link", name="Save the picture")).to_be_visible()
    after = page.locator("#glass").screenshot()
    page.get_by_role("button", name="Show before").click()
    expect(page.get_by_label("Before and after")).to_have_value("100")
    assert page.locator("#glass").screenshot() != after
    expect(page.locator("#camera-button")).to_be_visible(visible=page.is_phone)
    assert not any(address.endswith("/trace") for address in page.requested)
    page.get_by_text("For engineers").click()
    expect(page.get_by_role("figure")).to_have_count(5)
    expect(page.locator("#timing")).to_contain_text(
        re.compile(r"pfafn/fp32/\w+: \d+ ms in the net")
    )


def test_by_keyboard_alone(page):
    for stop in (page.get_by_role("link", name="API"), page.get_by_label("Person photo")):
        page.keyboard.press("Tab")
        expect(stop).to_be_focused()
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Space")
    chooser.value.set_files({"name": "me.png", "mimeType": "image/png", "buffer": encoded(scene())})
    expect(page.get_by_role("button", name="Remove")).to_be_visible()
    for _ in range(4 + page.is_phone):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name=HOSTILE_ID)).to_have_attribute("aria-pressed", "true")
    expect(result(page)).to_be_visible()


def test_each_photos_fault_is_told_there_at_once_in_a_shoppers_words(page):
    give(page, "Garment")
    fault(page, "garment", "on a plain background")
    give(page, "Person", b"no photo")
    fault(page, "person", "Choose a JPEG or PNG")
    assert "--" not in page.locator("main").inner_text()

    page.evaluate("() => { File.prototype.arrayBuffer = () => Promise.reject(new DOMException()) }")
    give(page)
    fault(page, "person", "If it was moved, choose it again")


def test_a_photo_that_is_moved_once_chosen_or_has_lapsed_still_serves(page, site, tmp_path):
    scene().save(tmp_path / "me.png")
    with page.expect_response("**/people/*") as shown:
        page.get_by_label("Person photo").set_input_files(tmp_path / "me.png")
    expect(page.get_by_alt_text("Your photo")).to_be_visible()
    (tmp_path / "me.png").unlink()
    client_of(site[1]).delete(shown.value.url)
    pick(page)
    expect(result(page)).to_be_visible()
    with page.expect_response(lambda response: response.request.method == "DELETE"):
        page.get_by_role("button", name="Remove").click()
    expect(result(page)).to_be_hidden()


def test_dropped_heic_photos_are_shown(page):
    make = "b => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(b)], 'a')); return d }"  # noqa: E501
    for target, picture in {"#glass": scene(), "#garment-drop": shirt("black")}.items():
        pillow_heif.from_pillow(picture).save(file := io.BytesIO())
        page.dispatch_event(
            target, "drop", {"dataTransfer": page.evaluate_handle(make, list(file.getvalue()))}
        )
    expect(result(page)).to_be_visible()
    expect(page.get_by_alt_text("Your photo")).to_have_js_property("naturalWidth", 64)
    tile = np.array(Image.open(io.BytesIO(page.locator("#own img").screenshot())).convert("L"))
    assert tile[len(tile) // 2, tile.shape[1] // 2] < 30 < 220 < tile[8, 8]


def test_everything_that_fails_can_be_tried_again(page):
    page.route("**/garments?*", lambda route: route.fulfill(status=502, body="Bad Gateway"))
    page.route("**/garments/*", lambda route: route.abort())
    page.reload()
    fault(page, "catalog", "not answering")
    page.unroute("**/garments?*")
    page.get_by_role("button", name="Try again").click()
    give(page)
    page.route("**/tryon", lambda route: route.abort())
    pick(page)
    fault(page, "result", "not answering")
    expect(thumbnail := tiles(page).nth(1).locator("img")).to_have_class("broken")
    page.unroute_all()
    pick(page)
    expect(result(page)).to_be_visible()
    expect(thumbnail).to_have_js_property("naturalWidth", 192)


@pytest.mark.parametrize("page", ["phone"], indirect=True)
def test_a_paused_server_is_given_up_on(page, site):
    give(page)
    expect(page.get_by_alt_text("Your photo")).to_be_visible()
    site[2].send_signal(signal.SIGSTOP)
    try:
        pick(page)
        fault(page, "result", "not answering")
    finally:
        site[2].send_signal(signal.SIGCONT)
    page.get_by_role("button", name="Try again").click()
    expect(result(page)).to_be_visible()


def test_the_catalogue_grows_in_view_and_is_searched(page):
    page.get_by_role("button", name="Show more").evaluate("more => { more.click(); more.click() }")
    expect(tiles(page)).to_have_count(120)
    in_view(tiles(page).nth(60))
    page.get_by_role("button", name="Show more").click()
    expect(tiles(page)).to_have_text([HOSTILE_ID, "blue", *(f"tee-{n:03}" for n in range(FILLERS))])
    expect(page.get_by_role("button", name="Show more")).to_be_hidden()
    page.get_by_label("Search by name").fill("TEE 127")
    expect(tiles(page)).to_have_text(["tee-127"])
    page.get_by_label("Search by name").fill("torn")
    expect(page.get_by_text("Nothing has that name.")).to_be_visible()


def test_the_mode_is_offered_only_where_there_is_a_choice(page, site):
    expect(page.get_by_role("radio")).to_have_count(0)
    health = client_of(site[1]).get("/healthz").json() | {"modes": ["full", "upper", "lower"]}
    page.route("**/healthz", lambda route: route.fulfill(json=health))
    page.reload()
    give(page)
    pick(page)
    expect(result(page)).to_be_visible()
    with page.expect_response("**/tryon") as asked:
        page.get_by_label("Bottom").check()
    assert asked.value.status == 422  # This network has no such mode, which shows that it was sent.


@pytest.mark.parametrize("page", ["desktop"], indirect=True)
def test_the_first_try_in_the_api_documentation_works_and_the_photos_stay(page):
    give(page)
    with page.expect_popup() as opened:
        page.get_by_role("link", name="API").click()
    docs = opened.value
    docs.get_by_text("/tryon").first.click()
    docs.get_by_role("button", name="Try it out").click()
    for name, picture in {"person": scene(), "garment": shirt()}.items():
        file = {"name": "a.png", "mimeType": "image/png", "buffer": encoded(picture)}
        docs.locator(f"[data-property-name={name}] input[type=file]").set_input_files(file)
    with docs.expect_response("**/tryon") as answer:
        docs.get_by_role("button", name="Execute").click()
    assert answer.value.status == 200
    docs.close()
    expect(page.get_by_alt_text("Your photo")).to_be_visible()


@pytest.mark.parametrize("page", ["desktop"], indirect=True)
def test_it_works_where_no_two_requests_reach_the_same_server(page):
    page.route("**/people", lambda route: route.fulfill(json={"id": "known-to-another"}))
    give(page)
    pick(page)
    expect(result(page)).to_be_visible()
