"""A real headless Chromium, cut off from the network."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest


def in_chromium(folder, probe):
    """Opens the page `probe` in `folder`, and gives the JSON that it leaves in its <pre id="found">."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium")
    (folder / "probe.html").write_text(probe)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
        f"--user-data-dir={folder / 'profile'}",
    ]
    command = [browser, *flags, "--dump-dom", (folder / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    return json.loads(html.unescape(re.search(r'<pre id="found">(.*?)</pre>', dom, re.DOTALL)[1]))
