"""A real headless Chromium. Anything that a page logs or throws fails the test."""

import os
import re
import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_PATIENCE_MS = 60_000


@asynccontextmanager
async def open_page(**options):
    """`options` are those of Playwright's `new_page`."""
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
    if path is None:
        pytest.skip("Chromium is not on PATH, and CHROMIUM does not name it")
    expect.set_options(timeout=_PATIENCE_MS)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        page = await browser.new_page(**{"viewport": {"width": 1280, "height": 800}} | options)
        page.set_default_timeout(_PATIENCE_MS)
        faults = []

        def note(message):
            # A standby's 503 and a lost connection are logged too, and the page handles those.
            # Chromium asks for the icon again whenever the address changes.
            expected = re.search(r"/status/|/icon\.svg", message.location["url"])
            if not (expected and message.text.startswith("Failed to load")):
                faults.append(message.text)

        page.on("console", note)
        page.on("pageerror", lambda error: faults.append(str(error)))
        try:
            yield page
        finally:
            await browser.close()
            assert faults == [], faults
