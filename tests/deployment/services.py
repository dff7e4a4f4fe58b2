"""The commands as processes of their own, and a proxy that a test can cut."""

import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

PROGRAMS = Path(sys.executable).parent
PATIENCE = 120


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return outcome


class Service:
    def __init__(self, program, *arguments, typed="", **environment):
        self._typed = typed
        self._command = [PROGRAMS / program, *map(str, arguments)]
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        self._environment = inherited | environment
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=self._environment,
            text=True,
        )
        if self._typed is not None:
            with suppress(BrokenPipeError), self.process.stdin as keyboard:
                keyboard.write(self._typed)
        self.lines = []
        self._reader = threading.Thread(target=self._read, args=(self.process, self.lines))
        self._reader.start()

    @staticmethod
    def _read(process, lines):
        with process.stderr:
            for line in process.stderr:
                lines.append(line)

    @property
    def log(self):
        return "".join(self.lines)

    def await_log(self, words):
        eventually(lambda: words in self.log or not self._reader.is_alive())
        assert words in self.log, self.log

    def wait(self, seconds=PATIENCE):
        status = self.process.wait(seconds)
        self.process.stdin.close()
        self._reader.join()
        return status

    def kill(self):
        self.process.kill()
        self.wait()

    def restart(self):
        self.kill()
        self.start()


class Proxy(socketserver.ThreadingTCPServer):
    """An HTTPS proxy that knows one address, and sends it to a port on loopback."""

    daemon_threads = True

    def __init__(self, address, port):
        super().__init__(("127.0.0.1", 0), _Tunnel)
        self.address, self.port = address, port
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.asked, self.cut = set(), False
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Tunnel(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, caller = self.server, self.request
        with suppress(OSError, IndexError):
            address = caller.recv(4096).split()[1].decode()
            proxy.asked.add(address)
            if address != proxy.address or proxy.cut:
                return
            with socket.create_connection(("127.0.0.1", proxy.port)) as link:
                caller.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                while True:
                    for source in select.select([caller, link], [], [])[0]:
                        # What is on its way when the line is cut is lost.
                        if not (chunk := source.recv(65536)) or proxy.cut:
                            return
                        (link if source is caller else caller).sendall(chunk)
