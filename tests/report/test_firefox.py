"""The calculator in Firefox, with decimal commas. Unlike Chromium, it refills forms on reload.

Playwright drives only its own build of Firefox, so this speaks Marionette to the system's.
"""

import json
import os
import shutil
import socket
import subprocess
import time

import pandas as pd
import pytest

from report.test_typed_values import AGE, run_with

_PREFERENCES = {
    "marionette.port": 0,
    "intl.accept_languages": "de-DE",
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}


class Firefox:
    def __init__(self, port):
        self.stream = socket.create_connection(("127.0.0.1", port), timeout=120).makefile("rwb")
        self._received()
        self.do("NewSession")

    def _received(self):
        length = b"".join(iter(lambda: self.stream.read(1) or b":", b":"))
        return json.loads(self.stream.read(int(length)))

    def do(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self.stream.write(b"%d:%s" % (len(message), message))
        self.stream.flush()
        *_, error, answer = self._received()
        assert not error, error
        return answer.get("value")

    def read(self, selector, what):
        script = f"return document.querySelector(arguments[0]).{what}"
        return self.do("ExecuteScript", script=script, args=[selector])

    def type(self, text):
        [field] = self.do("FindElement", using="css selector", value="input").values()
        self.do("ElementClear", id=field)
        self.do("ElementSendKeys", id=field, text=text)


@pytest.fixture
def firefox(tmp_path):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("firefox is not on PATH")
    lines = (f'user_pref("{key}", {json.dumps(value)});' for key, value in _PREFERENCES.items())
    (tmp_path / "user.js").write_text("\n".join(lines))
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", tmp_path]
    with subprocess.Popen(command, env=os.environ | {"HOME": str(tmp_path)}) as process:
        try:
            port, deadline = tmp_path / "MarionetteActivePort", time.monotonic() + 120
            while not (port.exists() and port.read_text()):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.1)
            browser = Firefox(int(port.read_text()))
            with browser.stream:
                yield browser
        finally:
            process.terminate()


def test_what_is_typed_is_read_rightly_and_the_effect_is_always_the_fields(firefox, tmp_path):
    results = run_with(AGE)
    results.report(page := tmp_path / "report.html")

    def assert_effect_at(age):
        expected = results.predict(pd.DataFrame({"age": [age], "sex": "F"})).cate[0]
        assert float(firefox.read("output", "dataset.cate")) == pytest.approx(expected)

    firefox.do("Navigate", url=page.as_uri())
    for typed in "45,5", "45.5":
        firefox.type(typed)
        assert_effect_at(45.5)
    messages = {"500": "(16 to 110)", "-40": "(16 to 110)", "abc": "a number", "45.125": "two ways"}
    for typed, message in messages.items():
        firefox.type(typed)
        assert firefox.read("output strong", "textContent") == "–"
        assert message in firefox.read("output", "textContent")
    for leaving in [("Navigate", {"url": "about:blank"}), ("Back", {})], [("Refresh", {})]:
        firefox.type("25")
        for command, parameters in leaving:
            firefox.do(command, **parameters)
        assert_effect_at(float(firefox.read("input", "value")))
    assert firefox.read(".finding svg", "getAttribute('aria-label')").startswith("Figure 1.")
    assert firefox.read("html", "scrollWidth") <= firefox.read("html", "clientWidth")
