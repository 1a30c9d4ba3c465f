"""Rewrites the README's tables of speeds from those of docs/performance.md.

python -m benchmarks.readme
"""

import re
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
README, PERFORMANCE = ROOT / "README.md", ROOT / "docs" / "performance.md"
_HEADER = "| Workloads | Best paged peer | Any peer |"
_TRACES_HEADER = "| Trace, on an H200 | FlashInfer's time over ours |"
_KINDS = {"prefill": "prefill", "decode": "decode", "mixed": "mixed steps"}  # by a workload's first word


class Row(NamedTuple):
    workload: str
    ratios: tuple[float, ...]  # to the best paged peer, and to the best of all


def main_rows(performance: str) -> list[Row]:
    """The bf16 rows of the page's first table, which is as benchmarks.report prints it."""
    table = re.search(r"(?:^\|.*\n)+", performance, re.MULTILINE)
    if not table:
        raise ValueError(f"{PERFORMANCE.name} has no table")
    header, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table[0].splitlines())
    columns = [header.index(peers) + 1 for peers in ("best paged", "best of all")]
    return [Row(line[0], tuple(float(line[i]) for i in columns)) for line in lines if "fp8" not in line[0]]


def speed_table(rows: list[Row]) -> str:
    lines = [_HEADER, "|---|---|---|"]
    for kind, label in _KINDS.items():
        columns = zip(*(row.ratios for row in rows if row.workload.startswith(kind)), strict=True)
        lines.append(_line(label, [f"{min(column):.2f} to {max(column):.2f}" for column in columns]))
    means = [geometric_mean(column) for column in zip(*(row.ratios for row in rows), strict=True)]
    lines.append(_line(f"geometric mean of all {len(rows)}", [f"{mean:.2f}" for mean in means]))
    return "\n".join(lines) + "\n"


def _line(label: str, cells: list[str]) -> str:
    return f"| {' | '.join([label, *cells])} |"


def _table(name: str, page: str, header: str) -> str:
    tables: list[str] = re.findall(rf"^{re.escape(header)}\n(?:\|.*\n)*", page, re.MULTILINE)
    if len(tables) != 1:
        raise ValueError(f"{name} must have one table that starts with {header!r}, but has {len(tables)}")
    return tables[0]


def updated(readme: str, performance: str) -> str:
    for header, table in (
        (_HEADER, speed_table(main_rows(performance))),
        (_TRACES_HEADER, _table(PERFORMANCE.name, performance, _TRACES_HEADER)),
    ):
        readme = readme.replace(_table(README.name, readme, header), table)
    return readme


def main() -> None:
    readme, performance = (page.read_text(encoding="utf-8") for page in (README, PERFORMANCE))
    README.write_text(updated(readme, performance), encoding="utf-8")


if __name__ == "__main__":
    main()
