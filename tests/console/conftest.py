import os

import pytest
from playwright.sync_api import expect, sync_playwright

from support.servers import require_program, wait_for

PATIENCE_MS = 30_000
FIREFOX_PREFERENCES = {
    "focusmanager.testmode": True,  # or a headless window has no focus
    "browser.download.alwaysOpenPanel": False,  # which would take it
}


@pytest.fixture(scope="package")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture
def saved_by(downloads):
    """Clicks, and gives the bytes that were saved. It watches the folder, as Firefox sends no event."""

    def click(button):
        before = set(downloads.iterdir())
        button.click()

        def saved():
            button.page.wait_for_timeout(10)
            whole = (file for file in downloads.iterdir() if file.suffix not in (".part", ".crdownload"))
            return b"".join(file.read_bytes() for file in whole if file not in before)

        return wait_for(saved)

    return click


@pytest.fixture(scope="package")
def tab(downloads):
    """One for all these tests, because a new one takes longer than most of them.

    Not for the whole session: while Playwright runs, no other test could call asyncio.run.
    """
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        if os.environ.get("OPSERVE_TEST_BROWSER") == "firefox":
            # Playwright switches off its telemetry and updates, and drives this build through WebDriver BiDi.
            browser = playwright.firefox.launch(
                channel="moz-firefox",
                executable_path=require_program("firefox-esr"),
                firefox_user_prefs=FIREFOX_PREFERENCES,
                downloads_path=downloads,
            )
        else:
            # Playwright adds the flags that keep Chromium from calling home.
            flags = ["--disable-gpu", "--disable-quic"]
            browser = playwright.chromium.launch(
                executable_path=require_program("chromium"), args=flags, downloads_path=downloads
            )
        tab = browser.new_page(viewport={"width": 1440, "height": 860}, accept_downloads=True)
        tab.set_default_timeout(PATIENCE_MS)
        yield tab


@pytest.fixture
def page(tab):
    """Fails the test if a script throws, the security policy blocks anything, or another host is asked."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error.stack),
        "dialog": lambda dialog: (faults.append(f"alert {dialog.message}"), dialog.dismiss()),
        "console": lambda line: "Content Security Policy" in line.text and faults.append(line.text),
        "request": lambda sent: (
            "//127.0.0.1:" in sent.url or sent.url.startswith("data:") or faults.append(sent.url)
        ),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    tab.evaluate("location.host && sessionStorage.clear()")
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert faults == []
