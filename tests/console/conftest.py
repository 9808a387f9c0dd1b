import pytest
from playwright.sync_api import expect, sync_playwright

from support.servers import require_program

PATIENCE_MS = 30_000


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: while Playwright runs, no other test could call asyncio.run."""
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        # Playwright adds the flags that keep Chromium from calling home.
        yield playwright.chromium.launch(
            executable_path=require_program("chromium"), args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, the security policy blocks anything, or another host is asked."""
    faults = []
    page = browser.new_page(viewport={"width": 1440, "height": 860})
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("dialog", lambda dialog: (faults.append(f"alert {dialog.message}"), dialog.dismiss()))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
    yield page
    page.close()
    assert faults == []
