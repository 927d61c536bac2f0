"""A serving benchmark's results, as they were just measured or as `serve-bench --json` stored them."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Final, Literal, TypedDict

from tilestep._core.files import FileError, read_json, write_json
from tilestep.harness.serving.agreement import LogProbs, Verdict, judge
from tilestep.harness.serving.loads import Load
from tilestep.harness.serving.redaction import redacted

FORMAT, VERSION = "tilestep-serving", 2  # Version 2 only added fields, each with a default.
STOCK: Final = "stock"
PLUGIN: Final = "plugin"
SIDES: Final = (STOCK, PLUGIN)


@dataclass
class Setup:
    """What two sides must share to be compared."""

    model: str
    arguments: list[str]  # What both sides' servers got, but for the sizes. It never holds a secret.
    loads: list[Load]
    repeats: int
    together: bool  # Whether both servers were up at once and took turns.

    def __post_init__(self) -> None:
        self.arguments = redacted(self.arguments)


@dataclass
class Repeat:
    output_tokens_per_second: float
    median_ms: dict[str, float]  # By vLLM's names: ttft, tpot, itl and e2el.
    p99_ms: dict[str, float]
    prompt_tokens: int
    cached_tokens: int  # Those of the prompts that the prefix cache held.
    host_step_ms: float | None = None  # The host's time for the median step.

    def __post_init__(self) -> None:
        _check_figures(self.output_tokens_per_second, *self.median_ms.values(), *self.p99_ms.values())
        _check_figures(self.host_step_ms or 0)


@dataclass
class Profile:
    """The first card, while it serves one prompt for each request that is in flight at once."""

    launches: int
    kernel_ms: dict[str, float]  # These add up to the card's busy time.
    step_ms: float | None = None  # The busy time of the median step.
    layer_us: float | None = None  # That of a delta-rule layer in that step, if it decodes.
    layer_launches: int | None = None

    def __post_init__(self) -> None:
        _check_figures(*self.kernel_ms.values(), self.step_ms or 0, self.layer_us or 0, self.layer_launches or 0)


@dataclass
class Routing:
    """The commonest size of step under a load, and the distinct experts that a layer took in such a step."""

    tokens: int
    experts: float  # The mean over the layers and the steps.

    def __post_init__(self) -> None:
        _check_figures(self.tokens, self.experts)


@dataclass
class Timings:
    repeats: list[Repeat]
    profile: Profile | None
    routing: Routing | None = None


@dataclass
class Variant:
    """Stock again, with further flags."""

    flags: list[str]
    loads: dict[str, Timings]  # Empty if it failed.
    failure: str | None = None


class Count(TypedDict):
    served: int
    declined: int
    reasons: dict[str, int]


@dataclass
class Side:
    date: str
    machine: dict[str, str]
    tilestep: str
    loads: dict[str, Timings]
    log_probs: LogProbs
    parts: dict[str, Count] = field(default_factory=dict)  # As `tilestep.integrations.vllm.counts` gives them.
    start_seconds: float | None = None  # None if the servers started together, and so slowed each other.
    variants: list[Variant] = field(default_factory=list)

    def __post_init__(self) -> None:
        _check_figures(self.start_seconds or 0)


@dataclass
class ServingRun:
    setup: Setup
    sides: dict[Literal["stock", "plugin"], Side]

    def __post_init__(self) -> None:
        if not (self.sides and self.setup.loads and self.setup.repeats > 0):
            raise ValueError("it has no sides, no loads or no repeats")
        for name, side in self.sides.items():
            for loads in (side.loads, *(variant.loads for variant in side.variants if variant.failure is None)):
                for load in self.setup.loads:
                    if load.name not in loads or len(loads[load.name].repeats) != self.setup.repeats:
                        raise ValueError(f"the {name} side lacks repeats of the load {load.name}")
        if len({len(side.log_probs.together) for side in self.sides.values()}) > 1:
            raise ValueError("the sides have different numbers of log probabilities")

    @classmethod
    def read(cls, path: Path) -> "ServingRun":
        return read_json(path, FORMAT, VERSION, cls)[0]

    @classmethod
    def merged(cls, paths: Sequence[Path]) -> "ServingRun":
        """One file, or two that each hold one side of the same setup on the same kind of machine."""
        (first, run), *others = ((path, cls.read(path)) for path in paths)
        for path, other in others:
            if both := run.sides.keys() & other.sides.keys():
                raise FileError(f"{first} and {path} both hold the {min(both)} side; expected one side from each")
            ours, theirs = ({**vars(each.setup), **next(iter(each.sides.values())).machine} for each in (run, other))
            for name in [name for name in ours if ours[name] != theirs.get(name)]:
                raise FileError(f"{first} and {path} differ in their {name}: {ours[name]} and {theirs.get(name)}")
            run = cls(run.setup, {**run.sides, **other.sides})
        return run

    def write(self, path: Path) -> None:
        write_json(path, FORMAT, VERSION, asdict(self))

    @property
    def engine(self) -> str:
        return "SGLang" if any("sglang" in side.machine for side in self.sides.values()) else "vLLM"

    @property
    def verdict(self) -> Verdict | None:
        stock, plugin = self.sides.get(STOCK), self.sides.get(PLUGIN)
        return judge(stock.log_probs, plugin.log_probs) if stock and plugin else None


def _check_figures(*figures: float) -> None:
    for figure in figures:
        if not 0 <= figure < math.inf:
            raise ValueError(f"a figure is {figure}; expected a finite number that is not negative")
