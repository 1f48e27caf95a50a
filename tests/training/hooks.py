"""Contexts that a forked command runs in. They watch it, or do it harm at an exact moment."""

import hashlib
import itertools
import json
import os
import resource
import signal
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from hf_daod import distributed
from hf_daod.core import terminal
from hf_daod.data.images import decoding
from hf_daod.method import Step
from hf_daod.runs import stages, validation
from hf_daod.shared_work import Job
from hf_daod.training.learner import Learner

_FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def _note(notes, value):
    with Path(f"{notes}.{os.environ.get('RANK', 0)}").open("a") as file:
        file.write(json.dumps(value) + "\n")


@contextmanager
def _before_batches(act):
    """Call `act(number, learner, batches)` before each batch is learnt. The first is number 1."""
    learn, numbers = Learner.learn, itertools.count(1)

    def hooked(learner, batches, *rest):
        act(next(numbers), learner, batches)
        return learn(learner, batches, *rest)

    with mock.patch.object(Learner, "learn", hooked):
        yield


def _digest(tensors):
    digest = hashlib.sha1()
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().numpy())
    return digest.hexdigest()


@contextmanager
def watch_steps(notes):
    """Note for each batch DRU's window before it, this process's pseudo-labels, and all tensors after it."""
    learn, count, own = Learner.learn, Step.count, []

    def counting(step, name, value):
        if name == "teacher_boxes":
            own.append(value)
        count(step, name, value)

    def watched(learner, *rest):
        own.clear()
        window = [_digest(part.maps for part in seen.parts) for seen in getattr(learner.method, "window", ())]
        taken = learn(learner, *rest)
        digest = _digest(tensor for _, tensor in sorted(learner.tensors().items()))
        _note(notes, {"window": window, "pseudo_labels": sum(own), "digest": digest})
        return taken

    with mock.patch.object(Learner, "learn", watched), mock.patch.object(Step, "count", counting):
        yield


@contextmanager
def watch_scoring(notes):
    """Note the true boxes of each image that is scored."""
    score = stages.score

    def watched(truths, *rest):
        _note(notes, [truth.boxes.tolist() for truth in truths])
        return score(truths, *rest)

    with mock.patch.object(stages, "score", watched), mock.patch.object(validation, "score", watched):
        yield


@contextmanager
def watch_images(notes):
    """Note the name of each image that is opened, for its pixels or only for its header."""
    opened = decoding._opened

    def watched(source, name):
        _note(notes, name)
        return opened(source, name)

    with mock.patch.object(decoding, "_opened", watched):
        yield


@contextmanager
def watch_passes(notes, stop=None):
    """Note each batch of shared work as it is done. `stop=(job, number, signal)` ends such a batch with a signal."""
    on, counts = Job.on, Counter()

    def watched(job, items):
        kind = job.name.split()[0]
        counts[kind] += bool(items)
        results = on(job, items)
        if stop and distributed.is_main() and [kind, counts[kind]] == stop[:2]:
            os.kill(os.getpid(), stop[2])
        for key, _ in items.values():
            _note(notes, [job.name, key])
        return results

    with mock.patch.object(Job, "on", watched):
        yield


@contextmanager
def moments(notes, output, kill=None, rank=0):
    """Count the moments of three kinds, and note the counts at the end. `kill=(kind, number)` sends SIGKILL at one.

    A "step" moment follows each module's forward pass. A "save" moment precedes each operation on a checkpoint's
    files, and a "stage" moment each one on the files that begin or end a stage.
    """
    counts = Counter()

    def reach(kind):
        counts[kind] += 1
        if [kind, counts[kind]] == kill and distributed.rank() == rank:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, arguments):
        if event in _FILE_EVENTS and threading.current_thread() is threading.main_thread():
            path = str(arguments[0])
            if path.startswith(output) and "metrics.jsonl" not in path:
                reach("save" if path.startswith(f"{output}/checkpoints") else "stage")

    sys.addaudithook(audit)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: reach("step")):
        yield
    _note(notes, counts)


def send_signal(number, batch, rank=0):
    def act(now, *_):
        if now == batch and distributed.rank() == rank:
            os.kill(os.getpid(), number)

    return _before_batches(act)


def poison(pixels=(), logits=(), gradients=(), rank=0):
    """On one process, in the batches listed, make source pixels, the student's logits or a gradient not finite."""
    undo = ExitStack()

    def act(now, learner, batches):
        undo.close()
        if distributed.rank() != rank:
            return
        student = learner.method.student
        predict = student.predict

        def diverged(seen):
            predictions = predict(seen)
            return replace(predictions, logits=predictions.logits * torch.nan)

        if now in pixels:
            batches[0].source.images.pixels[0] = torch.nan
        if now in logits:
            undo.enter_context(mock.patch.object(student, "predict", diverged))
        if now in gradients:
            weight = student.stock.model.query_position_embeddings.weight
            undo.enter_context(weight.register_hook(lambda gradient: gradient + torch.inf))

    return _before_batches(act)


def fill_disk(batch, room):
    """From that batch on, no file can grow beyond `room` bytes."""

    def act(now, *_):
        if now == batch:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    return _before_batches(act)


def exhaust_memory(batch, rank=0):
    """Ask the real allocator for more than any address space holds."""

    def act(now, *_):
        if now == batch and distributed.rank() == rank:
            terminal._SECONDS_FOR_MAIN_TO_FAIL = 0
            torch.empty(2**60, dtype=torch.uint8)

    return _before_batches(act)
