"""Starting commands on one or several processes, and waiting for what they do."""

import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from torch.distributed import TCPStore

ROOT = Path(__file__).parents[2]
ON_CPU = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "1", "PYTHONUNBUFFERED": "1"}
ON_CPU["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
_SECONDS_UNTIL_HUNG = 300


def wait_until(condition):
    deadline = time.monotonic() + _SECONDS_UNTIL_HUNG
    while not condition():
        assert time.monotonic() < deadline, "a process hangs"
        time.sleep(0.02)


def command_line(options):
    """`options` are flags by name, and the recipe."""
    flags = {name: value for name, value in options.items() if name != "recipe" and value is not None}
    return [options["recipe"], *(f"--{name}={value}" for name, value in flags.items())]


@dataclass
class Outcome:
    statuses: list  # by rank, as are the logs
    logs: list

    @property
    def log(self):
        return "".join(self.logs)

    def succeeded(self):
        assert set(self.statuses) == {0} and "Traceback" not in self.log, (self.statuses, self.log)
        return self

    @property
    def error(self):
        """The one message that a failed command must end with."""
        assert all(self.statuses) and "Traceback" not in self.log, (self.statuses, self.log)
        messages = re.findall(r"^error: (.*)", self.log, re.MULTILINE)
        assert len(messages) == 1, self.log
        return messages[0]


class Nursery:
    """The other end of nursery.py. It stands in for a launcher: it hosts the rendezvous and ends the stragglers."""

    def __init__(self, folder, env):
        self._logs = (folder / f"{number}.log" for number in itertools.count())
        self._server = subprocess.Popen(
            [sys.executable, "-m", "tests.training.nursery"],
            cwd=ROOT,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def close(self):
        self._server.communicate()

    def _ask(self, request):
        print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())

    def run(self, options, processes=1, meanwhile=lambda pids: None, **hooks):
        """Run a recipe to its end, inside the contexts of hooks.py that the keywords name."""
        envs = [{}]
        if processes > 1:
            listener = socket.create_server(("127.0.0.1", 0))
            port = listener.getsockname()[1]
            store = TCPStore("127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())
            shared = {"MASTER_ADDR": store.host, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
            shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
            envs = [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(processes)]
        logs = [next(self._logs) for _ in envs]
        requests = [
            {"argv": command_line(options), "env": env, "log": log, "hooked": hooks}
            for env, log in zip(envs, logs, strict=True)
        ]
        statuses = dict.fromkeys(map(self._ask, requests))

        def running():
            statuses.update({pid: self._ask(pid) for pid, status in statuses.items() if status is None})
            return [pid for pid, status in statuses.items() if status is None]

        try:
            meanwhile(list(statuses))
            wait_until(lambda: not running() or statuses[next(iter(statuses))])  # until the main process fails
            for pid in running():
                os.kill(pid, signal.SIGTERM)
            wait_until(lambda: not running())
        finally:
            for pid in running():
                os.kill(pid, signal.SIGKILL)
        return Outcome(list(statuses.values()), [log.read_text() for log in logs])
