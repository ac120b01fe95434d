"""Reads the data on which a result is judged, and keeps it apart from the data that made that."""

from dataclasses import replace

from headgauge.api.job import Job
from headgauge.data.dataset import Dataset
from headgauge.data.read import Data, read_data
from headgauge.data.text import window_count
from headgauge.engine.running.fit import fitted


def read_evaluation(job: Job, eval_data: Data, data: Dataset | None) -> Dataset:
    """Reads `eval_data`, for the task that the labels of `data` may have settled.

    All rows are read. Of running text, `batches` may ask for more windows than is usual.
    """
    spec = data.spec if data else job.model.spec
    options = replace(job.data_options, batches=None)
    n_windows = max(window_count(options), window_count(job.data_options))
    options = replace(options, text_windows=n_windows)
    evaluation = fitted(job.model, read_data(eval_data, spec, options))
    earlier_notes = data.notes if data else ()
    job.note(*(f"Evaluation data: {n}" for n in evaluation.notes if n not in earlier_notes))
    return evaluation


def without_evaluation(job: Job, data: Dataset, evaluation: Dataset) -> Dataset:
    """Returns `data` without its copies of evaluation examples.

    If most of it is such copies, the user has asked for figures on the data itself, and gets them.
    """
    others = data.ids_not_in(evaluation)
    n_copies = data.size - len(others)
    if not n_copies:
        return data
    if n_copies > len(others):
        job.note(
            f"The evaluation data holds {n_copies:,} of the {data.size:,} examples that choose "
            "the result, so the figures flatter it."
        )
        return data
    job.note(
        f"The evaluation data also holds {n_copies:,} of the {data.size:,} examples of the data. "
        "Those only judge the result, and choose nothing."
    )
    return data.subset(others)
