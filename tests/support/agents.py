"""Runs the real coding agents through `hostler launch`, where they can reach nothing but loopback."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from .harness import HOSTLER, Scripted, stop
from .network import Namespace

KEY = "a-made-up-key"
CONTEXT = 32768

# These keep the agents from waiting for their vendors' servers. `launch` leaves such choices to the user.
_OFFLINE = {
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "AIDER_CHECK_UPDATE": "false",
    "AIDER_ANALYTICS": "false",
    "AIDER_SHOW_RELEASE_NOTES": "false",
}
_CODEX_OFFLINE = ["-c", "analytics.enabled=false", "-c", "check_for_update_on_startup=false"]

# The arguments with which each agent works on the prompt that follows them, without asking anything.
_UNATTENDED = {
    "claude": ["--allowedTools", "Read,Edit,Bash,Agent", "-p"],
    "codex": [*_CODEX_OFFLINE, "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"],
    "opencode": ["run"],
    "aider": ["--no-git", "--yes-always", "--message"],
}


class Coder(Scripted):
    """The script and the record of scripted_coder.py."""

    def command(self, port="${PORT}"):
        return [sys.executable, "-IS", str(Path(__file__).with_name("scripted_coder.py")), str(self.folder), str(port)]

    def prompts(self, job):
        """The messages of each request that it answered with a step of this job."""
        return [each["body"]["messages"] for each in self.seen("request") if each["reply"].startswith(f"[{job} ")]

    def summaries(self):
        """What it wrote when it was asked to sum a job up."""
        return [each["reply"] for each in self.seen("request") if each["reply"].startswith("<summary>")]


class Desk:
    """A project, an empty home, and a network of its own."""

    def __init__(self, lab):
        programs = os.environ.get("HOSTLER_TEST_AGENTS")
        if not programs:
            pytest.skip("`make test-agents` installs the agents and runs these")
        self._network = Namespace(lab.stack)
        lab.stack.callback(self._end_leftovers)
        self.lab = lab
        self.project = lab.folder / "project"
        self._home = lab.folder / "agent-home"
        temporary = lab.folder / "tmp"
        for folder in (self.project, self._home, temporary):
            folder.mkdir()
        self.environment = {
            "PATH": f"{programs}:{Path(shutil.which('node')).parent}:/usr/bin:/bin",
            "HOME": str(self._home),
            "TMPDIR": str(temporary),
            "LANG": "C.UTF-8",
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "HOSTLER_API_KEY": KEY,
            **_OFFLINE,
        }

    def serve(self, jobs, context=CONTEXT, name="coder", **settings):
        """Starts a Hostler that needs a key, and whose one model follows these jobs. It returns that model."""
        coder = Coder(self.lab.new_folder(), self.lab.stack, context=context, jobs=jobs)
        models = {name: coder.variant(context=context, continues=True, **settings)}
        with self._network.entered():
            self.hostler = self.lab.hostler(api_keys=[KEY], models=models)
        return coder

    def outcomes(self):
        """How the requests ended, as Hostler recorded them."""
        with self._network.entered():
            return {each["outcome"] for each in self.hostler.http.get("/hostler/requests").json()["requests"]}

    def ask(self, agent, prompt, *arguments, model=None):
        """Has an agent work on one prompt, and returns all that it printed."""
        return self.launch(agent, *_UNATTENDED[agent], prompt, *arguments, model=model)

    def launch(self, agent, *arguments, model=None, typed=""):
        """Runs an agent, which must succeed, and returns all that it printed."""
        # It prints to a file, because a pipe would be held open by anything that the agent left running.
        output = self.lab.new_folder()
        with output.open("w") as file:
            process = self.start(agent, *arguments, model=model, stdin=subprocess.PIPE, stdout=file, stderr=file)
        try:
            process.communicate(typed.encode(), timeout=45)
        finally:
            print(output.read_text()[-4000:])
        assert process.returncode == 0
        return output.read_text()

    def start(self, agent, *arguments, model=None, **streams):
        """Starts an agent, which ends with the test at the latest."""
        chosen = ["--model", model] if model else []
        command = [*HOSTLER, "launch", agent, "--url", self.hostler.url, *chosen, "--", *arguments]
        with self._network.entered():
            process = subprocess.Popen(
                command, env=self.environment, cwd=self.project, start_new_session=True, **streams
            )
        self.lab.stack.callback(stop, process)
        return process

    def _end_leftovers(self):
        """Kills what still runs in this desk's own network, because an agent's daemon outlives the agent."""
        with self._network.entered():
            own_network = Path("/proc/thread-self/ns/net").readlink()
        for pid in psutil.pids():
            with suppress(OSError):
                if Path(f"/proc/{pid}/ns/net").readlink() == own_network:
                    os.kill(pid, signal.SIGKILL)
