"""Headless Chromium, the one on PATH, driven by Playwright.

with browser_page() as page:
    page.goto(path.as_uri())
    assert page.problems == []
"""

import contextlib
import urllib.parse

from tests.harness.servers import program

# Without these Chromium calls home at every start.
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def browser_page(width=1280, height=720, scale=1):
    """A page that can reach only files and loopback.

    `page.problems` lists its uncaught errors, and the requests for anywhere else, which are not sent.
    """
    from playwright.sync_api import sync_playwright

    binary = program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=binary, args=_QUIET)
        try:
            page = browser.new_page(viewport={"width": width, "height": height}, device_scale_factor=scale)
            page.problems = []

            def is_elsewhere(url):
                return urllib.parse.urlsplit(url).hostname not in (None, "127.0.0.1")

            def refuse(route):
                page.problems.append(f"asked for {route.request.url}")
                route.abort()

            page.route(is_elsewhere, refuse)
            page.on("pageerror", lambda error: page.problems.append(f"raised {error}"))
            yield page
        finally:
            browser.close()
