"""Runs the server as a real process, with or without a terminal."""

import fcntl
import os
import pty
import struct
import subprocess
import termios

import httpx
from helpers import COMMAND, cli, free_port, is_ready, until, user

from iq_console.server.state_dir_lock import lock_holder


class Terminal:
    """A process on a pseudo-terminal. If that is its `controlling` one, closing it sends SIGHUP."""

    def __init__(self, words, controlling=True, env=None):
        self.master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 40, 140, 0, 0))
        if controlling:
            words = ["setsid", "--ctty", *words]
        self.process = subprocess.Popen(
            list(map(str, words)),
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=not controlling,
            env=os.environ | {"TERM": "xterm-256color"} | (env or {}),
        )
        os.close(slave)
        os.set_blocking(self.master, False)
        self.output = b""

    def see(self, text):
        """Wait until the process has written some text since the last keys were typed."""

        def arrived():
            try:
                self.output += os.read(self.master, 1 << 16)
            except OSError:
                return text.encode() in self.output
            return False

        until(arrived)

    def type(self, keys):
        self.output = b""
        os.write(self.master, keys.encode())

    def exit_status(self):
        until(lambda: self.see("") or self.process.poll() is not None)
        return self.process.returncode


def children_of(pid):
    return subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout
    return state[:1] not in (b"", b"Z")


class Machine:
    """A state directory and a port, and the processes that a test starts on them."""

    def __init__(self, state_dir, serves=("--model", "mock")):
        self.state_dir = state_dir
        self.log = state_dir.with_name("serve.log")
        self.port = free_port()
        self.processes = []
        self.flags = [
            *serves,
            "--predictor",
            "prompt-length",
            "--state-dir",
            str(state_dir),
            "--port",
            str(self.port),
        ]

    def terminal(self, *words, **options):
        terminal = Terminal([*COMMAND, *words], **options)
        self.processes.append(terminal.process)
        return terminal

    def serve(self, *flags, env=None):
        command = [*COMMAND, "serve", *self.flags, *map(str, flags)]
        with self.log.open("a") as log:
            self.processes.append(
                subprocess.Popen(command, stderr=log, env=os.environ | (env or {}))
            )
        until(lambda: " on " in (lock_holder(self.state_dir) or "") and is_ready(self.port))
        return self.processes[-1]

    def ask(self, tokens=3):
        body = {"messages": user("Hi"), "max_tokens": tokens, "ignore_eos": True}
        return httpx.post(
            f"http://127.0.0.1:{self.port}/v1/chat/completions",
            json=body,
            trust_env=False,
            timeout=60,
        ).status_code

    @property
    def pid(self):
        return int(lock_holder(self.state_dir).split()[1].rstrip(","))

    def report(self):
        newest = max((self.state_dir / "recordings").iterdir(), key=os.path.getmtime)
        return cli("report", newest, "--json").json

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        if lock_holder(self.state_dir):  # A server that has detached is no longer among those.
            cli("stop", "--state-dir", self.state_dir, "--drain", 0)
