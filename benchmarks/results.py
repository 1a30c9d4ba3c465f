"""What a benchmark records, and the ratios drawn from it. This needs no GPU and no torch."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

OURS = "ours"
PAGED, ANY = ("paged",), ("paged", "flat")
UNSHARED = "plan without sharing"  # the kind of ours under FDA_SHARE_PREFIXES=never
CLIFFS = {"sweep": 1.1, "shared_sweep": 1.03}  # by suite: our time over the rival's


@dataclass
class Result:
    kind: (
        str  # "ours"; a peer's "paged" or "flat"; or the name of a baseline of our own, such as "bf16 cache"
    )
    us: float | None = None  # a call, or a layer
    error: float | None = None  # the worst of the eager call and the graph
    failed: str | None = None  # if so, the time counts for nothing
    unsupported: bool = False
    eager: bool = False  # timed without a graph


@dataclass
class Row:
    suite: str
    workload: str
    kv_dtype: str
    floor_us: float
    results: dict[str, Result]

    def best(self, kinds: Sequence[str]) -> tuple[float, str] | None:
        """The time and name of the fastest correct contender of these kinds."""
        times = [
            (r.us, name) for name, r in self.results.items() if r.us and r.kind in kinds and not r.failed
        ]
        return min(times, default=None)

    def ratio(self, kinds: Sequence[str]) -> float | None:
        """The best peer's time over ours: above 1, ours is faster."""
        peer, ours = self.best(kinds), self.best([OURS])
        return peer[0] / ours[0] if peer and ours else None

    def describe(self, name: str) -> str:
        """A rival's time, and what its column's heading does not say."""
        result = self.results[name]
        return f"{result.us:.1f}" + f" {name}" * (result.kind in ANY) + " eager" * result.eager

    def line(self) -> str:
        ours = self.results[OURS]
        text = f"{self.workload:<27} floor {self.floor_us:6.1f} ours {number(ours.us, '.1f'):>6}"
        text += f" err {ours.error:.4f}" if ours.error is not None else ""
        for label, kinds in comparisons([self]).items():
            if best := self.best(kinds):
                text += f" | {label} x{number(self.ratio(kinds), '.3f')} {self.describe(best[1])}"
        for name, result in self.results.items():
            if result.failed:
                alarm = "!!!!!!!! OUR RESULT FAILED" if name.startswith(OURS) else "peer failed"
                text += f"\n    {alarm}: {name}: {result.failed[:160]}"
        return text


def comparisons(rows: Sequence[Row]) -> dict[str, Sequence[str]]:
    """What ours is set against in one suite's rows, and the kinds of contender that count for each."""
    kinds = dict.fromkeys(result.kind for row in rows for result in row.results.values())
    rivals: dict[str, Sequence[str]] = {}
    if "paged" in kinds:
        rivals["fp8 peer" if rows[0].suite == "formats" else "best paged"] = PAGED
    if "flat" in kinds:
        rivals["best of all"] = ANY
    return rivals | {kind: [kind] for kind in kinds if kind not in (OURS, *ANY)}


def number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def summary(rows: Sequence[Row]) -> list[str]:
    """Geometric means over one suite's rows of each cache format, and a sweep's cliffs."""
    formats = dict.fromkeys(row.kv_dtype for row in rows)
    return [line for name in formats for line in _summary([row for row in rows if row.kv_dtype == name])]


def _summary(rows: Sequence[Row]) -> list[str]:
    lines = []
    for label, kinds in comparisons(rows).items():
        ratios = {row.workload: ratio for row in rows if (ratio := row.ratio(kinds))}
        if len(ratios) < 2:
            continue
        worst = min(ratios, key=ratios.__getitem__)
        mean = statistics.geometric_mean(ratios.values())
        text = f"Against the {label}: geometric mean {mean:.3f}"
        text += f" over {len(ratios)} of {len(rows)} {rows[0].kv_dtype} rows"
        decodes = [ratio for name, ratio in ratios.items() if name.startswith("decode")]
        if decodes:
            text += f", {statistics.geometric_mean(decodes):.3f} on decode"
        lines.append(f"{text}; lowest {ratios[worst]:.3f} on {worst}.")
        if cliff := CLIFFS.get(rows[0].suite):
            cliffs = [f"{name} {ratio:.2f}" for name, ratio in ratios.items() if ratio < 1 / cliff]
            lines.append(f"Over {cliff - 1:.0%} slower than the {label}: {', '.join(cliffs) or 'none'}.")
    return lines


@dataclass
class Record:
    """One run: the card and library versions, the rows, and figures that have no peer."""

    setting: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, path: Path) -> "Record":
        record = cls(**(data := json.loads(path.read_text())))
        record.rows = [
            Row(**row | {"results": {name: Result(**result) for name, result in row["results"].items()}})
            for row in data["rows"]
        ]
        return record
