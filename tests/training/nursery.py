"""Forks `hf-daod` commands from a process that has paid for the imports once. Each is a real process of its own.

It reads one JSON request a line: a command to start, answered by its id, or an id, answered by its exit status.
"""

import gc
import json
import os
import signal
import sys
import traceback
from contextlib import ExitStack
from importlib import import_module

import torch

from hf_daod.commands import main as cli
from hf_daod.models import runtime
from tests.training import hooks

_IMPORTED_ON_FIRST_USE = ("hf_daod.recipe.entry", "hf_daod.data.streams.parquet", "datasets", "docstring_parser")


def _run(argv, env, log, hooked):
    os.setsid()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it as ignored
    output = os.open(log, os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    try:
        with ExitStack() as stack:
            for name, options in hooked.items():
                stack.enter_context(getattr(hooks, name)(**options))
            cli.main(argv)
    except SystemExit as ending:
        if isinstance(ending.code, int):
            return ending.code
        print(ending.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _start(request):
    if child := os.fork():
        return child
    status = 1
    try:
        status = _run(**request)
        sys.stdout.flush()
    finally:
        os._exit(status)


def serve():
    for module in _IMPORTED_ON_FIRST_USE:
        import_module(module)
    runtime.prepare(torch.device("cpu"))
    gc.freeze()
    alive = set()
    for request in map(json.loads, sys.stdin):
        if isinstance(request, dict):
            alive.add(answer := _start(request))
        else:
            ended, status = os.waitpid(request, os.WNOHANG)
            alive.discard(ended)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        print(json.dumps(answer), flush=True)
    for child in alive:
        os.kill(child, signal.SIGKILL)


if __name__ == "__main__":
    serve()
