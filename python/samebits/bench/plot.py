"""A report as a picture: one panel a group, one bar a row and peer."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from samebits.bench.report import CpuRow, Report, Row
from samebits.bench.workloads import GROUPS, OURS

_MEASURED, _RECORDED = "#2a6fb0", "#b9c4cf"


def plot(report: Report, path: Path) -> None:
    panels = max(1, len(report.groups))
    columns, lines = min(panels, 2), (panels + 1) // 2
    figure = Figure(figsize=(7 * columns, 5 * lines), layout="constrained")
    figure.suptitle(f"samebits on {report.machine['device']}", fontweight="bold", parse_math=False)
    for index, (name, rows) in enumerate(report.groups.items(), start=1):
        _group(figure.add_subplot(lines, columns, index), name, rows)
    if report.cpu:
        _cpu(figure.add_subplot(), report.cpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def _label_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1)


def _group(axes: Axes, name: str, rows: list[Row]) -> None:
    group = GROUPS[name]
    recorded = {peer: entry.recorded for row in rows for peer, entry in row.entries.items() if peer != OURS}
    for index, (peer, old) in enumerate(recorded.items()):
        height = 0.8 / len(recorded)
        ratios = [row.ratio((peer,)) for row in rows]
        bars = axes.barh(
            [y - 0.4 + (index + 0.5) * height for y in range(len(rows))],
            [ratio or 0 for ratio in ratios],
            height,
            color=_RECORDED if old else _MEASURED,
            label=f"against {peer}" + " (recorded)" * old,
        )
        labels = [
            f"{ratio:.2f}" if ratio else "failed" * (peer in row.entries)
            for row, ratio in zip(rows, ratios, strict=True)
        ]
        axes.bar_label(bars, labels, padding=3, fontsize=8, bbox={"color": "white", "pad": 0.5})
    axes.axvline(group.floor.ratio, color="#c0392b", linestyle="--", label=f"floor, {group.floor.ratio:g}")
    _label_rows(axes, [row.name for row in rows])
    axes.set(title=group.title, xlabel="the peer's time over ours: above 1, samebits is faster")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=3, frameon=False, fontsize=9)


def _cpu(axes: Axes, rows: list[CpuRow]) -> None:
    bars = axes.barh(range(len(rows)), [row.giga_multiply_adds_per_core_second for row in rows], color=_MEASURED)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    _label_rows(axes, [row.name for row in rows])
    axes.set(title="CPU back end", xlabel="G multiply-adds a second per core")
