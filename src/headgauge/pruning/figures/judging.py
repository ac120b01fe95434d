"""Measures all final figures of a pruned model, on the data that has chosen nothing."""

from dataclasses import dataclass, replace

from headgauge.models.attached.model import Attached
from headgauge.models.loading.onnx_files import OnnxFiles
from headgauge.pruning.cache import writes_with_a_cache
from headgauge.pruning.calibrating.splits import Calibration
from headgauge.pruning.figures.comparing import Change, before_and_after, on_own_text
from headgauge.pruning.figures.estimates import main_drop
from headgauge.pruning.figures.replies import replies
from headgauge.pruning.figures.runtimes import in_onnxruntime, in_torch
from headgauge.pruning.figures.speedometer import Speedometer
from headgauge.results.pruning import Pruning


@dataclass(frozen=True, eq=False)
class Judging:
    """Holds the data and the means of timing, by which a pruned model is compared."""

    calibration: Calibration
    speedometer: Speedometer

    def measured(self, pruning: Pruning, new: Attached, files: OnnxFiles | None) -> Pruning:
        """Returns `pruning` with the quality and speed of `new`, and of its ONNX `files`."""
        source, data = self.speedometer.model, self.calibration.evaluation
        change = before_and_after(source, new, data, self.calibration.metrics)
        pruning = self._with_quality(pruning, change)
        if samples := self.calibration.own_text:
            own_text = on_own_text(source, new, samples, change, self.calibration.metrics[0])
            pruning = replace(pruning, own_text=own_text)
        pruning = self._with_speed(pruning, new, files, change)
        if not writes_with_a_cache(source):
            return pruning
        (old_speed, new_speed), texts = replies(source, new, data, self.speedometer.stopwatch.dtype)
        return replace(
            pruning,
            before=replace(pruning.before, tokens_per_second=old_speed),
            after=replace(pruning.after, tokens_per_second=new_speed),
            samples=texts,
        )

    def _with_quality(self, pruning: Pruning, change: Change) -> Pruning:
        calibration = self.calibration
        metric = calibration.metrics[0]
        # The plan makes a loss of every metric, and the results hold the metric itself.
        sign = -1 if calibration.calibration_metric.info.higher_is_better else 1
        changes = {
            name: figure.change_from(change.intact[name])
            for name, figure in change.pruned.items()
            if name in change.intact
        }
        drop, drop_low, drop_high = main_drop(change.intact, change.pruned) or (None, None, None)
        return replace(
            pruning,
            metric=metric.info.name,
            higher_is_better=metric.info.higher_is_better,
            from_intact=metric.is_distance,
            before=replace(change.before, loss=0.0) if metric.is_distance else change.before,
            after=change.after,
            loss_increase_low=change.interval[0],
            loss_increase_high=change.interval[1],
            task_change_low={name: interval.low for name, interval in changes.items()},
            task_change_high={name: interval.high for name, interval in changes.items()},
            drop=drop,
            drop_low=drop_low,
            drop_high=drop_high,
            curve=tuple(
                replace(point, loss=sign * point.loss, random_loss=sign * point.random_loss)
                for point in pruning.curve
            ),
            curve_metric=calibration.calibration_metric.info.name,
            evaluation=calibration.evaluation.info.description,
            doubts=calibration.doubts,
        )

    def _with_speed(
        self, pruning: Pruning, new: Attached, files: OnnxFiles | None, change: Change
    ) -> Pruning:
        """Adds a row for each runtime. The main speed is that of an 8-bit file, if there is one."""
        speedometer = self.speedometer
        timing, rows = in_torch(speedometer.model, new, speedometer.stopwatch, change)
        if files and speedometer.intact_files:
            data = self.calibration.evaluation
            onnx_timing, onnx_rows = in_onnxruntime(
                speedometer.intact_files, files, speedometer.stopwatch, data, change
            )
            rows += onnx_rows
            timing = onnx_timing if speedometer.serves_int8 else timing
        slow, fast = timing.middle_speedups(-1)
        return replace(
            pruning,
            before=timing.added_to(pruning.before, 0),
            after=timing.added_to(pruning.after, -1),
            speedup=timing.speedup(-1),
            speedup_low=slow,
            speedup_high=fast,
            runtimes=tuple(rows),
        )
