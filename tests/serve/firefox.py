"""Just enough WebDriver BiDi to drive a stock Firefox, which Playwright cannot."""

import contextlib
import itertools
import json
import shutil
import subprocess

from serving import PATIENCE, wait_until
from support import lacking
from websockets.sync.client import connect

PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "media.navigator.streams.fake": True,
    "media.navigator.permission.disabled": True,
}


class Firefox:
    def __init__(self, line):
        self._line, self._numbers = line, itertools.count()
        self._call("session.new", capabilities={})
        self._tab = {"context": self._call("browsingContext.getTree")["contexts"][0]["context"]}

    def goto(self, url):
        self._call("browsingContext.navigate", url=url, wait="complete", **self._tab)

    def run(self, script):
        return self._evaluated(script).get("value")

    def wait_for(self, script):
        wait_until(lambda: self.run(f"Boolean({script})"))

    def click(self, selector):
        self.wait_for(f"document.querySelector('{selector}')?.checkVisibility()")
        self.run(f"document.querySelector('{selector}').click()")

    def choose(self, selector, path):
        element = {"sharedId": self._evaluated(f"document.querySelector('{selector}')")["sharedId"]}
        self._call("input.setFiles", element=element, files=[str(path)], **self._tab)

    def _evaluated(self, script):
        answer = self._call(
            "script.evaluate", expression=script, target=self._tab, awaitPromise=True
        )
        assert answer["type"] == "success", answer
        return answer["result"]

    def _call(self, method, **params):
        self._line.send(json.dumps({"id": next(self._numbers), "method": method, "params": params}))
        answer = json.loads(self._line.recv(PATIENCE))
        assert answer["type"] == "success", answer
        return answer["result"]


@contextlib.contextmanager
def firefox(profile):
    """It resolves no name, and its camera shows plain colours."""
    program = shutil.which("firefox-esr") or shutil.which("firefox") or lacking("Firefox")
    lines = [f'user_pref("{name}", {json.dumps(value)});' for name, value in PREFERENCES.items()]
    (profile / "user.js").write_text("\n".join(lines))
    command = [program, "--headless", "--no-remote", "--profile", profile]
    command += ["--remote-debugging-port", "0"]
    with (log := profile / "log").open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        wait_until(lambda: "BiDi listening on" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        address = log.read_text().partition("BiDi listening on")[2].split()[0]
        with connect(
            f"{address}/session", proxy=None, open_timeout=PATIENCE, ping_interval=None
        ) as line:
            yield Firefox(line)
    finally:
        process.terminate()
        process.wait(PATIENCE)
