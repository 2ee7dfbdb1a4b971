"""The page, in real Chromium, on a phone and on a desktop."""

import base64
import io
import re
import signal

import numpy as np
import pillow_heif
import pytest
from browsing import SCREENS, chromium, fault, give, in_view, pick, result, saved, tiles, visiting
from drawn_photos import encoded, scene, shirt, shirt_mask
from PIL import Image
from playwright.sync_api import expect
from serving import HOSTILE_ID, client_of, make_catalog, metric, running_server, wait_until

from metafit import TryOn
from metafit.serve.pictures import encode

FILLERS = 128
NAMES = [HOSTILE_ID, "blue", *(f"tee-{number:03}" for number in range(FILLERS))]

on_each_screen = pytest.mark.parametrize("page", SCREENS, indirect=True)
on_a_desktop = pytest.mark.parametrize("page", ["desktop"], indirect=True)


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    catalog = make_catalog(tmp_path_factory.mktemp("catalog"))
    shirt_mask().save(mask := tmp_path_factory.mktemp("mask") / "mask.png")
    for number in range(FILLERS):
        shirt((number, 0, 0)).save(catalog / f"tee-{number:03}.png")
        (catalog / f"tee-{number:03}_mask.png").hardlink_to(mask)  # quicker than finding it
    return catalog


@pytest.fixture(scope="module")
def site(bundle, catalog):
    with running_server(bundle, "--catalog", catalog) as (server, url), chromium() as browser:
        wait_until(lambda: not client_of(url).get("/garments").json()["checking"])
        yield browser, url, server


@pytest.fixture
def page(site, request):
    browser, url, _ = site
    with visiting(browser, url, getattr(request, "param", "phone")) as page:
        expect(tiles(page)).to_have_count(60)
        yield page


def dressed(page, name="blue"):
    give(page)
    pick(page, name)
    expect(result(page)).to_be_visible()


def is_held(page, address):
    return client_of(page.url).get(address).status_code == 200


def noting_people(page):
    """Give a function that lists the address of each photo that the page has sent since."""
    page.evaluate("""() => {
        const send = XMLHttpRequest.prototype.send;
        window.ids = [];
        XMLHttpRequest.prototype.send = function (form) {
            if (form?.has("id")) ids.push(form.get("id"));
            send.call(this, form);
        };
    }""")
    return lambda: [f"/people/{each}" for each in page.evaluate("ids")]


@on_each_screen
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


@on_each_screen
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
    page.route("**/trace", lambda route: route.abort())
    page.get_by_text("For engineers").click()
    fault(page, "stages", "not answering")
    expect(result(page)).to_be_attached()
    page.unroute("**/trace")
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_role("figure")).to_have_count(5)
    expect(page.locator("#timing")).to_contain_text(
        re.compile(r"pfafn/fp32/\w+: \d+ ms in the net")
    )
    with page.expect_response("**/trace") as traced:
        pick(page, "tee-001")
    answer = traced.value.json()  # The picture and the stages are those of one run.
    assert saved(page)[1] == base64.b64decode(answer["picture"].partition(",")[2])
    expect(page.get_by_alt_text("flow")).to_have_attribute("src", answer["stages"]["flow"])


@on_a_desktop
def test_by_keyboard_alone(page):
    for stop in (page.get_by_role("link", name="API"), page.get_by_label("Person photo")):
        page.keyboard.press("Tab")
        expect(stop).to_be_focused()
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Space")
    chooser.value.set_files({"name": "me.png", "mimeType": "image/png", "buffer": encoded(scene())})
    expect(page.get_by_role("button", name="Remove")).to_be_visible()
    for _ in range(3):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name=HOSTILE_ID)).to_have_attribute("aria-pressed", "true")
    expect(result(page)).to_be_visible()
    page.get_by_role("button", name="Remove").press("Enter")
    expect(page.get_by_label("Person photo")).to_be_focused()


def test_a_refused_file_is_explained_in_a_shoppers_words_and_the_good_one_stays(page):
    give(page)
    give(page, "Garment", encoded(shirt()))
    expect(result(page)).to_be_visible()
    shown = result(page).get_attribute("src")
    give(page, "Garment")
    fault(page, "garment", "on a plain background")
    give(page, "Person", b"%PDF-1.7")
    fault(page, "person", "Choose a JPEG or PNG")
    assert "--" not in page.locator("main").inner_text()
    expect(result(page)).to_have_attribute("src", shown)
    expect(page.locator("#own")).to_have_attribute("aria-pressed", "true")
    pick(page)
    assert saved(page)[0].startswith("tryon-blue-")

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
    page.locator("#catalog-fault button").dispatch_event("click")  # It may have tried by itself.
    give(page)
    page.route("**/tryon", lambda route: route.abort())
    pick(page)
    fault(page, "result", "not answering")
    (thumbnail := tiles(page).nth(1).locator("img")).scroll_into_view_if_needed()
    expect(thumbnail).to_have_class("broken")
    page.unroute_all()
    pick(page)
    expect(result(page)).to_be_visible()
    expect(thumbnail).to_have_js_property("naturalWidth", 192)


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
    expect(tiles(page)).to_have_text(NAMES)
    expect(page.get_by_role("button", name="Show more")).to_be_hidden()
    page.get_by_label("Search by name").fill("TEE 127")
    expect(tiles(page)).to_have_text(["tee-127"])
    page.get_by_label("Search by name").fill("torn")
    expect(page.get_by_text("Nothing has that name.")).to_be_visible()


def test_the_mode_is_offered_only_where_there_is_a_choice(page, site):
    expect(page.get_by_role("radio")).to_have_count(0)
    expect(page.get_by_text("Tops only")).to_be_visible()
    health = client_of(site[1]).get("/healthz").json() | {"modes": ["full", "upper", "lower"]}
    page.route("**/healthz", lambda route: route.fulfill(json=health))
    page.reload()
    give(page)
    pick(page)
    expect(result(page)).to_be_visible()
    expect(page.get_by_text("Tops only")).to_be_hidden()
    with page.expect_response("**/tryon") as asked:
        page.get_by_label("Bottom").check()
    assert asked.value.status == 422  # This network has no such mode, which shows that it was sent.


@on_a_desktop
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
    assert answer.value.headers["content-type"] == "image/png"
    docs.get_by_label("Media Type").first.select_option("image/jpeg")
    with docs.expect_response("**/tryon") as answer:
        docs.get_by_role("button", name="Execute").click()
    assert answer.value.headers["content-type"] == "image/jpeg"
    docs.close()
    expect(page.get_by_alt_text("Your photo")).to_be_visible()


@on_a_desktop
def test_it_works_where_no_two_requests_reach_the_same_server(page):
    page.route("**/people", lambda route: route.fulfill(json={"id": "known-to-another"}))
    give(page)
    pick(page)
    expect(result(page)).to_be_visible()


def test_a_photo_whose_id_never_reached_the_page_is_deleted_too(page):
    sent, held = noting_people(page), []

    def lose_the_answer():
        page.route("**/people", lambda route: held.append(route), times=1)

    def reach_the_server(count):
        wait_until(lambda: len(sent()) == count and held)
        held.clear()
        fields = {"files": {"person": encoded(scene())}, "data": {"id": sent()[-1].split("/")[-1]}}
        assert client_of(page.url).post("/people", **fields).status_code == 200

    lose_the_answer()
    give(page)
    reach_the_server(1)
    give(page, content=encoded(scene(1)))  # while the first is checked
    expect(page.get_by_alt_text("Your photo")).to_be_visible()
    wait_until(lambda: not is_held(page, sent()[0]))

    client_of(page.url).delete(sent()[1])
    lose_the_answer()
    pick(page)
    reach_the_server(3)
    page.get_by_role("button", name="Remove").click()  # while the lapsed one is sent again
    wait_until(lambda: not is_held(page, sent()[2]))


def test_remove_says_that_it_failed_until_it_has_worked(page):
    sent = noting_people(page)
    dressed(page)
    page.context.set_offline(True)
    page.get_by_role("button", name="Remove").click()
    fault(page, "remove", "could not remove your photo")
    assert is_held(page, sent()[0])
    page.context.set_offline(False)
    expect(page.locator("#remove-fault p")).to_be_empty()
    assert not is_held(page, sent()[0])


def test_leaving_deletes_the_photo_and_back_finds_the_page_working(page):
    sent = noting_people(page)
    dressed(page)
    [address], url = sent(), page.url
    # Playwright loses track of a page that comes from the cache, so we talk to Chromium.
    chrome = page.context.new_cdp_session(page)

    def run(script):
        return chrome.send("Runtime.evaluate", {"expression": script})["result"].get("value")

    page.goto(f"{url}page/style.css")
    wait_until(lambda: client_of(url).get(address).status_code == 404)
    run("setTimeout(() => history.back())")
    wait_until(lambda: run("window.ids?.length") == 1)  # the same page, and not a new one
    run("document.querySelector('[data-id=tee-001]').click()")
    wait_until(lambda: run("ids.length == 2 && !after.hidden && caption.textContent") == "tee-001")


def test_the_open_page_follows_the_folder(page, catalog):
    def colour(locator):
        picture = Image.open(io.BytesIO(locator.screenshot())).convert("RGB")
        return np.argmax(picture.getpixel((picture.width // 2, picture.height // 2)))

    dressed(page, "tee-001")
    old = saved(page)[1]
    tile = page.get_by_role("button", name="tee-001", exact=True)
    tile.focus()
    gone = [catalog / f"tee-00{n}{kind}.png" for n in (0, 5) for kind in ("", "_mask")]
    contents = {path: path.read_bytes() for path in [*gone, catalog / "tee-001.png"]}
    try:
        shirt("green").save(catalog / ".new.png")
        (catalog / ".new.png").replace(catalog / "tee-001.png")
        shirt().save(catalog / "Anorak.png")
        for path in gone:
            path.unlink()
        names = [HOSTILE_ID, "Anorak", *(n for n in NAMES[1:] if n not in ("tee-000", "tee-005"))]
        expect(tiles(page)).to_have_text(names[:60])
        expect(tile).to_be_focused()
        wait_until(lambda: colour(tile) == 1)
        expect(result(page)).to_be_visible()
        assert saved(page)[1] != old
        for count in (120, len(names)):
            page.get_by_role("button", name="Show more").click()
            expect(tiles(page)).to_have_text(names[:count])
        expect(page.locator("#count")).to_have_text("129 of 129")
    finally:
        (catalog / "Anorak.png").unlink()
        for path, content in contents.items():
            path.write_bytes(content)


def test_a_page_that_opens_on_nothing_fills_later(page):
    nothing = {"total": 0, "garments": [], "more": False, "checking": 0}
    page.route("**/garments?*", lambda route: route.fulfill(json=nothing))
    page.reload()
    expect(page.get_by_text("Nothing is on offer")).to_be_visible()
    page.unroute_all()
    expect(tiles(page)).to_have_count(60)
    expect(page.get_by_label("Search by name")).to_be_visible()


def test_a_phone_shows_the_next_step_the_garments_and_their_names(page):
    caption, long_name = page.locator("#caption"), tiles(page).first.locator("span")
    expect(caption).to_contain_text("First choose a photo")
    in_view(tiles(page).first.locator("img"))
    assert long_name.evaluate("name => name.scrollWidth <= name.clientWidth")
    give(page)
    expect(caption).to_have_text("Now pick a top.")
    in_view(tiles(page).first.locator("img"))
    pick(page, HOSTILE_ID)
    expect(result(page)).to_be_visible()
    expect(caption).to_have_text(HOSTILE_ID)
    page.evaluate("document.documentElement.style.fontSize = '200%'")
    for name in ("#save", "#flip", "#remove", "#caption"):
        in_view(page.locator(name))
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_a_finger_moves_the_divider_only_sideways(page):
    dressed(page)
    chrome, divider = page.context.new_cdp_session(page), page.get_by_label("Before and after")

    def swipe(across, down):
        for step in range(8):
            finger = {"x": 200 + across * step, "y": 200 + down * step}
            kind = "touchMove" if step else "touchStart"
            chrome.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [finger]})
        chrome.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    swipe(12, 1)
    expect(divider).to_have_value("75")
    swipe(-4, -20)
    wait_until(lambda: page.evaluate("scrollY") > 0)
    expect(divider).to_have_value("75")


def test_a_large_photo_is_shrunk_upright_with_progress_and_can_be_cancelled(page):
    grain = np.random.default_rng(0).integers(0, 40, (1500, 2000, 3), np.uint8)
    upright = Image.fromarray(np.asarray(scene(size=(2000, 1500))) + grain)
    (exif := Image.Exif())[0x0112] = 6
    photo = encoded(upright.rotate(90, expand=True), "JPEG", quality=100, subsampling=0, exif=exif)
    assert len(photo) > 3_700_000
    chrome, client = page.context.new_cdp_session(page), client_of(page.url)
    line = {"offline": False, "latency": 0, "downloadThroughput": -1}
    chrome.send("Network.enable")
    chrome.send("Network.emulateNetworkConditions", line | {"uploadThroughput": 5000})
    give(page, content=photo)
    expect(page.get_by_role("status")).to_have_text("Sending…")
    wait_until(lambda: 0 < page.locator("#progress").evaluate("bar => bar.value") < 1)
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("status")).to_be_empty()

    chrome.send("Network.emulateNetworkConditions", line | {"uploadThroughput": -1})
    before = metric(client, "people_bytes")
    with page.expect_response(
        lambda answer: (
            answer.headers.get("content-type") == "image/jpeg" and "/people/" in answer.url
        )
    ) as shown:
        give(page, content=photo)
    assert metric(client, "people_bytes") - before < 1_100_000
    expected = client.post("/people", files={"person": photo}).json()["id"]
    pictures = [client.get(address).content for address in (shown.value.url, f"/people/{expected}")]
    shrunk, whole = (np.asarray(Image.open(io.BytesIO(each)), float) for each in pictures)
    assert np.abs(shrunk - whole).mean() < 3


def test_a_large_cut_out_keeps_its_transparency(page):
    cut_out = Image.fromarray(np.random.default_rng(0).integers(0, 60, (1024, 768, 3), np.uint8))
    cut_out.putalpha(shirt_mask(4))
    give(page, "Garment", encoded(cut_out))
    expect(page.locator("#own img")).to_have_js_property("complete", True)
    tile = np.array(Image.open(io.BytesIO(page.locator("#own img").screenshot())).convert("L"))
    assert tile[len(tile) // 2, tile.shape[1] // 2] < 60 < 220 < tile[8, 8]
