"""Real processes on real terminals: the SSH link, attach, stop and signals."""

import fcntl
import os
import pty
import re
import signal
import stat
import struct
import subprocess
import sys
import termios
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from helpers import COMMAND, FORMATS, cli, free_port, is_ready, until, user

from iq_console.server.control_socket import SocketLink, lock_holder

pytestmark = pytest.mark.terminal


class Terminal:
    """With `controlling`, closing it sends SIGHUP."""

    def __init__(self, words, controlling=True, env=None):
        self.master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 40, 140, 0, 0))
        self.process = subprocess.Popen(
            [*["setsid", "--ctty"] * controlling, *map(str, words)],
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

    def ends(self):
        until(lambda: self.see("") or self.process.poll() is not None)
        return self.process.returncode


def children_of(pid):
    return subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout
    return state[:1] not in (b"", b"Z")


class Box:
    def __init__(self, state_dir):
        self.state_dir = state_dir
        self.port = free_port()
        self.processes = []
        self.flags = [
            "--model",
            "mock",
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

    def serve(self, *flags):
        self.processes.append(
            subprocess.Popen(
                [*COMMAND, "serve", *self.flags, *map(str, flags)], stderr=subprocess.DEVNULL
            )
        )
        until(lambda: "mock on" in (lock_holder(self.state_dir) or "") and is_ready(self.port))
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
        return cli(
            "report", max((self.state_dir / "recordings").iterdir(), key=os.path.getmtime), "--json"
        ).json


@pytest.fixture
def box(tmp_path):
    box = Box(tmp_path / ("a-long-name-" * 9))  # too long for a socket's path
    yield box
    if lock_holder(box.state_dir):
        os.kill(box.pid, signal.SIGKILL)
    for process in box.processes:
        process.kill()
        process.wait()


def test_a_stalled_terminal_holds_up_neither_serving_nor_a_stop(box):
    terminal = box.terminal(*box.flags)
    terminal.see("sends a burst")
    with open(f"/proc/{box.pid}/fd/0") as slave:  # noqa: PTH123
        termios.tcflow(slave, termios.TCOOFF)
    terminal.type("b" + "\t" * 200)  # far more frames than Textual's writer will queue
    assert [box.ask(40) for _ in range(3)] == [200] * 3
    assert cli("stop", "--state-dir", box.state_dir, "--drain", 0).status == 0
    assert terminal.process.wait(60) == 0 and box.report()["total"]["completed"] >= 3


@pytest.mark.parametrize("sighup", [True, False])
def test_serving_outlives_a_dropped_terminal_and_the_operator_comes_back(box, sighup):
    terminal = box.terminal(*box.flags, controlling=sighup)
    terminal.see("sends a burst")
    os.close(terminal.master)
    until(lambda: os.readlink(f"/proc/{box.pid}/fd/1") == os.devnull)  # noqa: PTH115
    until(lambda: len(children_of(box.pid)) == 1)  # the screen has gone, with its what-if process
    assert box.ask() == 200
    viewers = [box.terminal("attach", "--state-dir", box.state_dir) for _ in range(2)]
    for viewer in viewers:
        viewer.see("1 done")
    viewers[0].type("2")
    viewers[1].see("sejf")
    viewers[0].type("q")
    assert viewers[0].ends() == 0 and box.ask() == 200
    assert cli("stop", "--state-dir", box.state_dir).status == 0
    viewers[1].see("The server has stopped")
    assert terminal.process.wait(60) == 0


def test_without_an_api_it_finishes_its_work_after_a_hangup_and_ends(box, tmp_path):
    (tmp_path / "w.csv").write_text("prompt_tokens,output_tokens\n5,200\n")
    terminal = box.terminal(*box.flags, "--no-api", "--workload", tmp_path / "w.csv")
    terminal.see("Running 1/128")
    os.close(terminal.master)
    assert terminal.process.wait(60) == 0 and box.report()["total"]["completed"] == 1


def test_detaching_gives_the_shell_back(box):
    terminal = box.terminal(*box.flags, env={"NO_COLOR": "1"})
    terminal.see("sends a burst")
    assert not re.search(rb"\x1b\[(\d+;)*3[0-8](;\d+)*m", terminal.output)
    terminal.type("q")
    terminal.see("Detach")
    terminal.type("d")
    terminal.see("iq-console attach")
    assert terminal.ends() == 0 and box.ask() == 200
    assert stat.S_IMODE((box.state_dir / "control.sock").stat().st_mode) == 0o600


def test_sigterm_drains_and_a_second_start_says_what_is_there(box, tmp_path, postgres):
    url = postgres.new_database()
    process = box.serve("--db", url)
    assert (
        "attach --state-dir" in (err := cli("serve", *box.flags).err)
        and f"pid {process.pid}" in err
    )
    assert (
        "already serving on port" in cli("serve", *box.flags, "--state-dir", tmp_path / "other").err
    )
    statuses = []
    link = SocketLink(box.state_dir)
    asking = threading.Thread(target=lambda: statuses.append(box.ask(100)))
    asking.start()
    until(lambda: any(hasattr(event, "prompt_tokens") for event in link.take_events()))
    process.terminate()
    asking.join()
    assert (process.wait(60), statuses) == (0, [200])
    assert box.report() == cli("report", "--db", url, "--json").json


def test_after_sigkill_the_recording_holds_what_had_finished_and_the_next_start_is_clean(box):
    def outcomes():
        total = box.report()["total"]
        return total["completed"], total["unfinished"]

    for count in (2, 5, 11):
        process = box.serve()
        (predictor,) = until(lambda process=process: children_of(process.pid))
        with ThreadPoolExecutor(2) as pool:
            cut_off = [pool.submit(box.ask, 4000) for _ in range(2)]
            assert [box.ask() for _ in range(count)] == [200] * count
            until(lambda count=count: outcomes() == (count, 2))
            process.kill()
            assert all(isinstance(asked.exception(), httpx.HTTPError) for asked in cut_off)
        process.wait()
        assert outcomes() == (count, 2)
        assert "No InferQueue is running" in cli("stop", "--state-dir", box.state_dir).err
        until(lambda pid=predictor: not is_running(pid))


def test_without_a_terminal_the_console_says_so():
    ran = subprocess.run(
        [*COMMAND, "--model", "mock"], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert (
        ran.returncode == 1
        and "needs a terminal" in ran.stderr
        and "iq-console serve" in ran.stderr
    )


def test_replay_loads_no_model_and_no_torch(box):
    heavy = ("torch", "transformers", "llama_cpp", "huggingface_hub", "psycopg", "scipy", "uvicorn")
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({heavy})); from iq_console.__main__ "
        "import main; main()"
    )
    terminal = Terminal([sys.executable, "-c", script, "replay", FORMATS / "recording-1.jsonl"])
    box.processes.append(terminal.process)
    terminal.see("REPLAY")
    terminal.see("4 done")
    terminal.type("q")
    assert terminal.ends() == 0
