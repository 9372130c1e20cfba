"""An estimate of a run's time, from its products and the speed of this machine."""

from collections import defaultdict
from dataclasses import dataclass

from bitfold.config.jobs import TokenizeJob
from bitfold.config.layout import Layout, input_groups
from bitfold.config.methods import STEPS
from bitfold.config.params import Params
from bitfold.plan.defaults import expected_steps, expects_drift
from bitfold.plan.plan import Plan

# All that is not a product takes as long as the products do in a model of this hidden width.
BREAK_EVEN_WIDTH = 1000
SAMPLING_SLOWDOWN = 3.5  # A step has few rows, and reads all weights and the whole KV cache.
# What rounding one weight takes, as so many operations of a product in float32.
ROUNDING = {"rtn": 4e3, "gptq": 4e4, "guided": 2.4e5}
BUDGET, EXPORTING, DRIFT_PASSES = 4e4, 6e3, 5
READING = 3e9  # bytes a second, from a file to a GPU
START_UP = 20  # seconds
TOKENS_PER_TASK_ITEM, CHAT_TEXT_TOKENS = 40, 2000


@dataclass(frozen=True)
class Speed:
    """Operations a second, in a large product."""

    float32: float
    fastest: float  # in bfloat16, where that is fast


def seconds(
    plan: Plan, layout: Layout, tokenize: TokenizeJob, tokens: int, speed: Speed, read_again: float
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the time of each stage that takes any, and the part of it that serves every size.

    `tokens` is the amount of calibration text. Writing it takes `read_again` bytes of weights.
    """
    params, text = plan.params, plan.calibration
    forward = 2 * layout.active_weights * (1 + BREAK_EVEN_WIDTH / layout.head.columns)
    fast = speed.fastest if params.calibrate.precision == "auto" else speed.float32

    written = tokens / 2 if text and text.own and not layout.seq2seq else 0
    scoring = _scored_tokens(params, tokenize) * forward / speed.float32
    stages = defaultdict(float, resolve=START_UP, baseline=scoring, perplexity=scoring)
    stages["tokenize"] = written * SAMPLING_SLOWDOWN * forward / fast + read_again / READING
    if chat := tokenize.chat:  # The held-out answers are written in float32.
        answers = chat.answers * chat.max_new_tokens
        stages["tokenize"] += answers * SAMPLING_SLOWDOWN * forward / speed.float32
    shared = {stage: stages[stage] for stage in ("resolve", "tokenize", "baseline")}
    if rounding := plan.rounding:
        if rounding.measurement.needs_text:
            passes = 4 if rounding.measurement.curvatures else 1
            measuring = "calibrate" if plan.calibrate.measurement else "ptq"
            stages[measuring] += tokens * (passes * forward + _moments(layout)) / fast
            shared[measuring] = stages[measuring]
        weights = sum(layout.targets[name].size for name in rounding.schemes)
        each = ROUNDING[rounding.solver.method] + (BUDGET if rounding.budget else 0)
        solving = "calibrate" if plan.calibrate.start else "ptq"
        stages[solving] += weights * each / speed.float32
        stages["export"] = weights * EXPORTING * len(params.export.formats) / speed.float32
        if expects_drift(params, layout, plan.schemes):
            stages[solving] += tokens * DRIFT_PASSES * forward / fast
    if (train := params.train).trains_anything:
        steps = expected_steps(params, layout, plan.schemes)
        rows = (2 * STEPS if steps is None else steps) * train.batch_size * train.grad_accum
        stages["train"] = 4 * rows * params.data.text_len * forward / speed.float32
        if train.tunes_in_float:
            shared["train"] = stages["train"]
    return dict(stages), shared


def _moments(layout: Layout) -> float:
    """Return the operations a token that H and G take. Only a triangle of each is computed."""
    total = 0.0
    for names in input_groups(layout.layers):
        first, rows = layout.layers[names[0]], sum(layout.layers[name].rows for name in names)
        if first.expert is None:
            total += first.columns**2 + rows * min(rows, 3 * first.columns)
        else:
            total += layout.chosen_experts * first.columns**2
    return total


def _scored_tokens(params: Params, tokenize: TokenizeJob) -> float:
    """Return the tokens that a model reads, or writes, to be scored."""
    tokens: float = params.perplexity.seq_len * (params.perplexity.max_windows or 0)
    tokens += TOKENS_PER_TASK_ITEM * len(params.lm_eval.tasks) * (params.lm_eval.limit or 0)
    if chat := tokenize.chat:
        answers = chat.answers * chat.max_new_tokens
        tokens += 2 * answers + chat.long_len + CHAT_TEXT_TOKENS
    return tokens
