"""Defines `measure_weights`, which describes heads by their weight matrices."""

from typing import Unpack

from headgauge.api.calls import Request, public_function
from headgauge.api.sections import second_moments
from headgauge.api.starting import running
from headgauge.data.read import Data
from headgauge.geometry.survey import survey
from headgauge.models.loading.opening import Model, open_model, open_weights
from headgauge.options import Options
from headgauge.report.results import Results


@public_function
def measure_weights(
    model: Model,
    data: Data | None = None,
    *,
    fold_norms: bool = False,
    composition: bool = False,
    **options: Unpack[Options],
) -> Results:
    """Measures the ranks of each head's weights, and how far the heads of a layer overlap.

    The measures are in `results.geometry`. With `data`, one more says how alike the directions
    are in which two heads write on that data. Without `data`, a safetensors checkpoint of a known
    family is read one layer at a time, so the model need not fit in memory.
    """
    request = Request.of(measure_weights, locals())
    opener = open_weights if data is None else open_model
    with running("weights", model, request, opener) as job:
        if data is not None:
            job = job.with_data(job.read(data), resumable=False)
        moments = second_moments(job)
        with job.timed("geometry"):
            geometry = survey(
                job.model, fold_norms=fold_norms, composition=composition, moments=moments
            )
        return job.finish(geometry=geometry)
