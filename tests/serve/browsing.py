"""Real Chromium, and a shopper's steps on the page."""

import contextlib
import shutil

from drawn_photos import encoded, scene
from playwright.sync_api import expect, sync_playwright
from serving import PATIENCE
from support import lacking

expect.set_options(timeout=PATIENCE * 1000)

SCREENS = {
    "phone": {"viewport": {"width": 390, "height": 720}, "is_mobile": True, "has_touch": True},
    "desktop": {"viewport": {"width": 1280, "height": 800}},
}


@contextlib.contextmanager
def chromium(*flags):
    """It knows no name but shop.test, which is this machine, and keeps pages for Back."""
    program = shutil.which("chromium") or shutil.which("google-chrome") or lacking("Chromium")
    names = "--host-resolver-rules=MAP shop.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program,
            args=[names, "--no-proxy-server", *flags],
            ignore_default_args=["--disable-back-forward-cache"],
        )


@contextlib.contextmanager
def visiting(browser, url, screen="phone", **options):
    """Yield the page, and fail if it throws, or asks another server for anything."""
    requested, faults = [], []
    with browser.new_context(**SCREENS[screen], color_scheme="dark", **options) as context:
        context.set_default_timeout(PATIENCE * 1000)
        context.on("request", lambda request: requested.append(request.url))
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        # Playwright starts to intercept file choosers with the first listener, but does not wait
        # for that. Left to `expect_file_chooser`, a key press can overtake it.
        page.on("filechooser", lambda _: None)
        page.goto(url)
        page.requested, page.is_phone = requested, screen == "phone"
        yield page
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
