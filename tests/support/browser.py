"""Headless Chromium. Playwright only drives it: the browser is the system's."""

import contextlib
import os
import shutil
import subprocess
import sys

from playwright.sync_api import sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_ONLY_LOOPBACK = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextlib.contextmanager
def chromium():
    path = _find() or _install()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_ONLY_LOOPBACK)
        with contextlib.closing(browser):
            yield browser


def _find():
    return next(filter(None, map(shutil.which, _NAMES)), None)


def _install():
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        raise RuntimeError(f"the page's tests need one of {', '.join(_NAMES)} on PATH")
    apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=200"]
    # A third party's repository may fail to update, and is not needed.
    subprocess.run([*apt, "update"])
    install = [*apt, "install", "--no-install-recommends", "chromium", "fonts-dejavu-core"]
    subprocess.run(install, check=True, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})
    return _find()


if __name__ == "__main__":
    try:
        _find() or _install()
    except RuntimeError as error:
        sys.exit(str(error))
