"""Starts a job: checks its options, joins the other processes, and opens its model."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TypeAlias

import torch

from headgauge import progress
from headgauge.api.calls import DATA_OPTIONS, Request
from headgauge.api.job import Job
from headgauge.api.output import check_out, check_save_spares_inputs, reserving_save
from headgauge.data.options import DataOptions
from headgauge.data.read import check_exists
from headgauge.engine.scheduling import workers
from headgauge.engine.scheduling.journal import exclusive
from headgauge.errors import HeadgaugeError, short_list
from headgauge.models.attached.model import Attached
from headgauge.models.hooking.patching import matmul_precision
from headgauge.models.hooking.standing import edited_heads
from headgauge.models.loading.opening import Model, open_model
from headgauge.options import ModelOptions, select_options

Opener: TypeAlias = Callable[[Model, ModelOptions], Attached]


@contextmanager
def running(
    command: str, model: Model, request: Request, opener: Opener = open_model
) -> Iterator[Job]:
    """Yields the job of a command that works on one model, and holds its folders meanwhile."""
    with set_up_process(command, request), reserving_save(model, request.options):
        job = open_job(command, model, request, opener)
        check_save_spares_inputs(job.model, request.options)  # An adapter has now named its base.
        with holding(job.out):
            yield job


@contextmanager
def set_up_process(command: str, request: Request) -> Iterator[None]:
    """Checks what needs no model, joins the other processes, and sets progress and precision."""
    _check_before_loading(command, request)
    options = request.options
    shows_progress = options.get("progress", False)
    with ExitStack() as stack:
        # Any process may report on the wait for the others. Afterwards only the first one prints.
        with progress.shown(shows_progress):
            stack.enter_context(workers.joined(options.get("distributed", False)))
        stack.enter_context(progress.shown(shows_progress and workers.rank() == 0))
        stack.enter_context(matmul_precision(tf32=options.get("tf32", False)))
        yield


def _check_before_loading(command: str, request: Request) -> None:
    options = request.options
    _data_options(request)  # They check themselves when they are made.
    makes_a_model = command in ("prune", "steer") or options.get("save")
    if makes_a_model and options.get("distributed") and workers.launched():
        raise HeadgaugeError("A model is rewritten by one process; start this without a launcher.")
    for name in DATA_OPTIONS:
        check_exists(options.get(name))
    check_out(options)


def open_job(command: str, model: Model, request: Request, opener: Opener = open_model) -> Job:
    """Opens the model, tells the user what was found in it, and returns a job without data."""
    started_at = time.perf_counter()
    model_options = select_options(request.options, ModelOptions)
    is_named = isinstance(model, str | os.PathLike)
    if is_named:
        progress.say(f"Loading {model}")
        if workers.count() > 1 and str(model_options.get("device")) in ("cuda", "auto"):
            model_options["device"] = _device_of_this_process()
    with matmul_precision(tf32=False):  # The proofs of the layout need every digit.
        attached = opener(model, model_options)
    n_heads = sum(len(site.heads) for site in attached.sites)
    progress.say(f"{n_heads} heads in {len(attached.sites)} layers; layout: {attached.layout}.")
    if attached.spec.task_reason:
        progress.say(f"Task: {attached.spec.task}, since {attached.spec.task_reason}.")
    job = Job(
        command=command,
        model=attached,
        request=request,
        data_options=_data_options(request),
        out=results_folder(request),
        model_was_named=is_named,
        seconds={"load": time.perf_counter() - started_at},
    )
    job.note(*attached.notes)
    edited = edited_heads(attached.module)
    if edited:
        job.note(
            f"Edits of {short_list(edited)} are in force. They count in all that is measured on "
            "data, and not in what is read from the weights. The intact model is the edited one, "
            "but a distance, such as kl, is taken from the unedited one."
        )
    return job


def results_folder(request: Request) -> Path | None:
    out = request.options.get("out")
    return Path(out) if out else None


def holding(folder: Path | None) -> AbstractContextManager[None]:
    """Keeps other runs out of `folder`, if there is one, for the length of a `with` block."""
    return exclusive(folder) if folder else nullcontext()


def _data_options(request: Request) -> DataOptions:
    return DataOptions(**select_options(request.options, DataOptions))


def _device_of_this_process() -> str:
    """Deals the machine's GPUs out to its processes."""
    n_gpus = torch.cuda.device_count()
    return f"cuda:{workers.local_rank() % n_gpus}" if n_gpus else "cpu"
