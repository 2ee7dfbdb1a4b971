"""The page, in real Chromium."""

import base64
import io
import shutil

import numpy as np
import pytest
from drawn_photos import encoded, scene, shirt, shirt_mask
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from serving import HOSTILE_ID, PATIENCE, make_catalog, running_server
from support import lacking

from metafit import TryOn

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def site(bundle, tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("google-chrome") or lacking("Chromium")
    catalog = make_catalog(tmp_path_factory.mktemp("catalog"))
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with running_server(bundle, "--catalog", catalog) as (_, url), sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[offline]), url


@pytest.fixture
def page(site):
    browser, url = site
    page, requested, faults = browser.new_page(viewport={"width": 360, "height": 740}), [], []
    page.set_default_timeout(PATIENCE * 1000)
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    # Playwright starts to intercept file choosers with the first listener, but does not wait for
    # that. Left to `expect_file_chooser`, a key press can overtake it.
    page.on("filechooser", lambda _: None)
    page.goto(url)
    expect(page.get_by_role("radio")).to_have_count(3)
    yield page
    page.close()
    assert not faults
    assert all(address.startswith((url, "blob:", "data:")) for address in requested)


def result(page):
    picture = page.get_by_alt_text("The person wearing the garment")
    expect(picture).to_be_visible()
    return Image.open(io.BytesIO(base64.b64decode(picture.get_attribute("src").split(",")[1])))


def drop(page, target, content):
    make = "bytes => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], 'a.png')); return d }"  # noqa: E501
    page.dispatch_event(target, "drop", {"dataTransfer": page.evaluate_handle(make, list(content))})


def tab_to(page, *stops):
    for stop in stops:
        page.keyboard.press("Tab")
        expect(stop).to_be_focused()


def test_by_keyboard_alone_at_phone_width(page, bundle):
    tab_to(page, page.get_by_role("link", name="API"), page.get_by_label("Person photo"))
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Space")
    chooser.value.set_files({"name": "me.png", "mimeType": "image/png", "buffer": encoded(scene())})
    tab_to(page, page.get_by_label("Garment photo"), page.get_by_role("radio").first)
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("radio", name="blue")).to_be_checked()
    with TryOn.load(bundle) as model:
        assert np.array_equal(result(page), model(scene(), shirt((20, 60, 160)), shirt_mask()))
    expect(page.get_by_role("status")).to_contain_text("ms in the network")
    expect(page.get_by_role("figure")).to_have_count(5)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_dropped_photos_and_a_refusal_that_clears_the_old_result(page):
    drop(page, "#person-drop", encoded(scene()))
    drop(page, "#garment-drop", encoded(shirt()))
    assert result(page)
    drop(page, "#person-drop", b"no photo")
    expect(page.get_by_role("alert")).to_contain_text("person photo")
    expect(page.get_by_alt_text("The person wearing the garment")).to_be_hidden()


def test_a_garments_name_stays_text(page):
    page.get_by_alt_text(HOSTILE_ID).click()
    expect(page.locator("#garment-drop span")).to_have_text(HOSTILE_ID)
    expect(page.get_by_alt_text("The garment", exact=True)).to_be_visible()


def test_the_api_documentation_loads_nothing_from_elsewhere(page):
    page.get_by_role("link", name="API").click()
    expect(page.get_by_text("/tryon").first).to_be_visible()
