"""The analyses that measure a model and leave it alone."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

from headgauge.ablation.sweep import summarise, sweep
from headgauge.api.job import Job, running
from headgauge.api.options import Model, Options
from headgauge.engine.collect import head_moments
from headgauge.engine.engine import Engine
from headgauge.engine.metrics import choose_metrics
from headgauge.errors import check_choice, check_positive
from headgauge.gauge.flip import flip_experiment, gauged_sites, settings_for
from headgauge.geometry.survey import survey
from headgauge.results.gauge import GaugeSweep
from headgauge.results.geometry import Geometry
from headgauge.results.results import Results


def audit(model: Model, data: Any = None, *, mode: str = "zero", metric: Any = None, draws: int = 5, **options: Unpack[Options]) -> Results:
    with running("audit", model, options, data=data) as job:
        ablation = None
        with job.optional("ablation"):
            job.read(data)
        job.keep_journal()
        moments = head_moments(job.model, job.data) if job.data else None
        geometry = job.section("geometry", Geometry, lambda: survey(job.model, moments=moments))
        gauge = job.section("gauge", GaugeSweep, lambda: flip_experiment(job.model, settings_for(["value", "orthogonal"], [], job.model.sites[0].d_head), gauged_sites(job.model, None), draws=draws, seed=job.seed, moments=moments))
        if job.data:
            with job.timed("ablation"):
                engine = Engine(job.model, job.data, choose_metrics(metric, job.data), mode=mode)
                ablation = summarise(engine, engine.heads, sweep(engine, engine.heads))
        return job.finish(geometry=geometry, gauge=gauge, ablation=ablation)
