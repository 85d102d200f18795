"""Runs Hostler and scripted workers as real processes, on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

HOSTLER = [sys.executable, "-m", "hostler"]
HELLO = [{"role": "user", "content": "Hello"}]

# The `gap` for a reply whose speed a test reads. A busy machine can leave Hostler unscheduled for tens of
# milliseconds, and tokens that it then reads together have no speed.
TIMED_GAP = 0.2

# The log entry for a failed start. Only its first line is at the margin, and the rest quote the worker.
_FAILED_START = re.compile(r"^\S.* can't start: .* Its last output:\n(?:  .*\n?)*", re.MULTILINE)


def wait_until(condition, seconds=30):
    """Polls a condition, and returns its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def events_of(reply):
    """A stream's events, decoded, with "[DONE]" as it is."""
    data = [event.removeprefix("data: ") for event in reply.text.split("\n\n") if event and event[0] != ":"]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


def text_of(reply):
    """The text of a successful chat reply, whether it is whole or streamed."""
    assert reply.status_code == 200, reply.text
    if reply.headers["content-type"] == "application/json":
        return reply.json()["choices"][0]["message"]["content"]
    choices = [choice for event in events_of(reply) if event != "[DONE]" for choice in event.get("choices", [])]
    return "".join(choice["delta"].get("content") or "" for choice in choices)


def has_own_traceback(log):
    """Whether Hostler's log has a traceback other than one that it quotes from a worker that failed to start."""
    return "Traceback" in _FAILED_START.sub("", log)


def config_text(**config):
    """A config with these keys. By default it takes a free port and discovers no models."""
    return yaml.safe_dump({"listen": "127.0.0.1:0", "discover": False, **config}, sort_keys=False)


def stop(process):
    process.terminate()
    try:
        process.wait(20)
    finally:
        process.kill()


class Scripted:
    """The script and the record of a scripted worker, whether Hostler starts it or the test does."""

    def __init__(self, folder, stack, **script):
        self.folder = folder
        self._stack = stack
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        folder.mkdir()
        (folder / "events.jsonl").touch()
        self.follow(**script)

    def follow(self, **script):
        """Replaces the script, whose keys scripted_worker.py lists."""
        (self.folder / "next.json").write_text(json.dumps(script))
        (self.folder / "next.json").replace(self.folder / "script.json")

    def command(self, port="${PORT}"):
        return [sys.executable, "-IS", str(Path(__file__).with_name("scripted_worker.py")), str(self.folder), str(port)]

    def variant(self, **settings):
        """A config's variant whose command starts this worker."""
        return {"command": self.command(), **settings}

    def run(self):
        """Starts the worker now, for use as an attached server."""
        self.process = subprocess.Popen(self.command(self.port))
        self._stack.callback(stop, self.process)
        wait_until(lambda: listening(self.port))
        return self

    def open(self, gate):
        """Lets the replies that wait at this gate go on."""
        (self.folder / gate).touch()

    def seen(self, kind):
        """The events of one kind that the worker has recorded, such as `start` or `request`."""
        lines = (self.folder / "events.jsonl").read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] == kind]


class Hostler:
    """A running `hostler serve`, with its config, its log and an HTTP client for it."""

    def __init__(self, lab, config, *arguments, env=None):
        folder = lab.new_folder()
        folder.mkdir()
        self.lab = lab
        self.config = folder / "config.yaml"
        self._log = folder / "log"
        self.config.write_text(config_text(**config))
        with self._log.open("w") as log:
            command = [*lab.program, "serve", "--config", self.config, *arguments]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=lab.env | (env or {}), cwd=folder)
        lab.stack.callback(self._close, lab.echo)
        wait_until(lambda: "Models:" in self.log_so_far() or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.log_so_far()
        self.url = re.search(r"listening on (\S+)/v1", self.log_so_far())[1]
        key = {"authorization": f"Bearer {config['api_keys'][0]}"} if "api_keys" in config else {}
        self.http = lab.stack.enter_context(client(base_url=self.url, headers=key))

    def _close(self, echo):
        log = self.whole_log()
        if echo:
            print(log)
        assert not has_own_traceback(log), "Hostler logged a traceback"

    def log_so_far(self):
        """A thread writes the log, so it lags behind the replies. Read this only in a condition that is waited for."""
        return self._log.read_text()

    def logs(self, text):
        """Waits until the log has this text, and returns the log up to then."""
        wait_until(lambda: text in self.log_so_far())
        return self.log_so_far()

    def whole_log(self):
        """Stops Hostler, and returns all that it logged. Only this shows that a line is absent, or comes once."""
        stop(self.process)
        return self.log_so_far()

    def chat(self, model="m", **fields):
        return self.http.post("/v1/chat/completions", json={"model": model, "messages": HELLO, **fields})

    def stream(self, model="m", **fields):
        body = {"model": model, "messages": HELLO, "stream": True, **fields}
        return self.http.stream("POST", "/v1/chat/completions", json=body)

    def reconfigure(self, **config):
        """Rewrites the config, and waits until Hostler has reloaded or refused it."""
        reloads = self.log_so_far().count("the config was")
        self.config.write_text(config_text(**config))
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self.log_so_far().count("the config was") > reloads)

    def status(self):
        return self.http.get("/hostler/status").json()

    def requests(self, **filters):
        return self.http.get("/hostler/requests", params=filters).json()["requests"]

    def workers(self, state=None):
        return [worker for worker in self.status()["workers"] if state in (None, worker["state"])]

    def ready(self, count=1):
        """Waits for exactly that many ready workers, and returns them."""

        def all_ready():
            workers = self.workers("ready")
            return workers if len(workers) == count else None

        return wait_until(all_ready, 120)

    def in_flight(self):
        return sum(worker["in_flight"] for worker in self.workers())

    def model_names(self):
        return [model["id"] for model in self.http.get("/v1/models").json()["data"]]

    def samples(self):
        return [s for family in text_string_to_metric_families(self.http.get("/metrics").text) for s in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels, or None if there is none."""
        found = [s.value for s in self.samples() if s.name == f"hostler_{name}" and labels.items() <= s.labels.items()]
        return sum(found) if found else None


def client(**options):
    return httpx.Client(timeout=120, trust_env=False, verify=False, **options)  # plain HTTP; loading CAs is slow


@cache
def _measurements_folder():
    return tempfile.TemporaryDirectory(prefix="measurements-")


def _share_measurements(home):
    """Lets this home use the engines' measurements from earlier tests. A dry run on MLX takes seconds."""
    (home / ".cache/hostler").mkdir(parents=True)
    (home / ".cache/hostler/measurements").symlink_to(_measurements_folder().name)


class Lab:
    """A folder and an empty home, and everything that a test started in them."""

    def __init__(self, folder, echo=True):
        self.echo = echo  # print each Hostler's log at its end
        self.program = HOSTLER
        self.folder = folder
        self.stack = ExitStack()
        self._count = 0
        self.home = folder / "home"
        self.home.mkdir()
        _share_measurements(self.home)
        foreign = (
            "HOSTLER_",
            "XDG_",
            "HF_HOME",
            "HF_HUB_CACHE",
            "HUGGINGFACE_",
            "OLLAMA_",
            "LLAMA_",
            "PYTHONDONTWRITE",
        )
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(foreign)} | {"HOME": str(self.home)}
        # Several test files run at once, and an engine's threads would spin while they wait for a core.
        self.env["OMP_WAIT_POLICY"] = "passive"

    def new_folder(self):
        self._count += 1
        return self.folder / str(self._count)

    def scripted(self, **script):
        return Scripted(self.new_folder(), self.stack, **script)

    def hostler(self, *arguments, env=None, **config):
        return Hostler(self, config, *arguments, env=env)

    def serving(self, worker, **settings):
        """A Hostler whose model `m` is one scripted worker."""
        return self.hostler(models={"m": worker.variant(**settings)})

    def machine(self):
        """Another Lab with a home of its own, as on a second machine. It ends with this one."""
        folder = self.new_folder()
        folder.mkdir()
        other = Lab(folder, self.echo)
        other.stack = self.stack
        return other

    def command(self, *arguments, env=None):
        """Runs a `hostler` command to its end, and returns the completed process."""
        options = {"capture_output": True, "text": True, "timeout": 120, "cwd": self.folder}
        result = subprocess.run([*self.program, *map(str, arguments)], env=self.env | (env or {}), **options)
        assert "Traceback" not in result.stderr, result.stderr
        return result
