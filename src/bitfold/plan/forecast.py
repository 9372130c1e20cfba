"""What a run will take on this machine, said before any work."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bitfold.config.jobs import Limits, TokenizeJob
from bitfold.config.layout import Layout
from bitfold.config.params import Params
from bitfold.console import in_words
from bitfold.plan.duration import Speed, seconds
from bitfold.plan.fit import GB, Room, longest_row, shortage, with_fitting_tokens
from bitfold.plan.memory import Estimate
from bitfold.plan.plan import Plan
from bitfold.plan.text import all_tokens


@dataclass(frozen=True)
class Forecast:
    """Amounts are in bytes, and times in seconds by stage."""

    memory: float  # that it takes here. It holds the model decoded where there is room.
    least_memory: float
    gpu: float
    disk: float
    later_disk: float  # if an earlier size has left the statistics
    exports: float  # of that disk, what stays
    seconds: dict[str, float]
    shared: dict[str, float]  # of those seconds, the work that serves every size
    is_timed: bool  # An epoch's length is not known before the data is read.
    tokens: int  # of calibration
    shortage: str | None  # what this machine lacks, and what would fit

    def after(self, earlier: "Forecast") -> "Forecast":
        """Return the forecast for a size that follows another."""
        left = Counter(self.seconds)
        left.subtract({s: min(t, earlier.shared.get(s, 0)) for s, t in self.shared.items()})
        return replace(self, seconds=dict(left), disk=self.later_disk)

    def sentences(self) -> list[str]:
        memory = f"{self.least_memory / GB:.1f} GB of memory"
        if self.memory > 1.1 * self.least_memory:
            memory += f" (and takes {self.memory / GB:.1f} where that is free)"
        gpu = f"{self.gpu / GB:.1f} GB of GPU memory, " if self.gpu else ""
        said = [f"This run needs about {gpu}{self.disk / GB:.1f} GB of disk, {memory}."]
        amount = f", with up to {self.tokens:,} tokens of calibration" if self.tokens else ""
        time = in_words(sum(self.seconds.values()))
        return said + [f"The whole run takes about {time} on this machine{amount}."] * self.is_timed


def forecast(
    params: Params, layout: Layout, plan: Plan, tokenize: TokenizeJob, room: Room, speed: Speed
) -> tuple[Forecast, Limits]:
    params = with_fitting_tokens(params, layout, plan.schemes, room)
    needs, tokens = (
        Estimate(params, layout, plan.schemes, room.hardware),
        all_tokens(params, layout, room.hardware.traits.is_gpu),
    )
    stages = needs.stages()
    least = max(needs.host(stage, need, room.one_process) for stage, need in stages.items())
    times, shared = seconds(plan, layout, tokenize, tokens, speed, needs.read_again())
    expected = Forecast(
        memory=max(least, needs.at_ease(room.memory, room.one_process)),
        least_memory=least,
        gpu=max(need.device for need in stages.values()) if room.hardware.gpu_bytes else 0,
        disk=needs.disk(cached=not room.one_process),
        later_disk=needs.disk(cached=not room.one_process, measures=False),
        exports=needs.exports(),
        seconds=times,
        shared=shared,
        is_timed=not (params.train.tunes and params.train.steps is None),
        tokens=tokens if plan.calibration else 0,
        shortage=shortage(params, layout, plan.schemes, room),
    )
    row_len = None
    if not (params.data.seq_len or expected.shortage):
        row_len = longest_row(params, layout, plan.schemes, tokenize.row_len, room)
    memory_gb = params.resources.memory_gb
    return expected, Limits(
        row_len=row_len, calibration_tokens=params.calibrate.tokens, memory_gb=memory_gb
    )


def in_turn(forecasts: Sequence[Forecast]) -> list[Forecast]:
    return [*forecasts[:1], *(later.after(forecasts[0]) for later in forecasts[1:])]


def together(forecasts: Sequence[Forecast]) -> Forecast:
    """Return the forecast for several sizes that are made in this order, and all kept."""
    times, forecasts = Counter[str](), in_turn(forecasts)
    for size in forecasts:
        times.update(size.seconds)
    disks = (f.disk + sum(e.exports for e in forecasts[:at]) for at, f in enumerate(forecasts))
    return Forecast(
        memory=max(f.memory for f in forecasts),
        least_memory=max(f.least_memory for f in forecasts),
        gpu=max(f.gpu for f in forecasts),
        disk=max(disks),
        later_disk=max(f.later_disk for f in forecasts),
        exports=sum(f.exports for f in forecasts),
        seconds=dict(times),
        shared=forecasts[0].shared,
        is_timed=all(f.is_timed for f in forecasts),
        tokens=max(f.tokens for f in forecasts),
        shortage=next((f.shortage for f in forecasts if f.shortage), None),
    )
