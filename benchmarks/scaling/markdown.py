"""The figures as the tables of docs/benchmarks.md."""

from collections import defaultdict

from scaling.cells import EARLIER, PEERS

_VERDICTS = {True: "met", False: "**missed**", None: ""}


def render(cells, timed, checks):
    """`cells` are all that were wanted, and `timed` has the figures of those that were tried."""
    verdicts = [(check.target, check.figure, _VERDICTS[check.met]) for check in checks]
    parts = ["### Targets", _table(("Target", "Measured", ""), verdicts)]
    by_shape = defaultdict(dict)
    for cell in filter(timed.__contains__, cells):
        by_shape[cell.shape].setdefault(cell.job, {})[cell.route] = timed[cell]
    for shape in sorted(by_shape, key=_order):
        jobs = by_shape[shape]
        header = ("Job", "Command", "API", "Rounds", "Traffic, MB", "Peers")
        parts += [f"### {_title(shape)}", _table(header, [_row(j, jobs[j]) for j in sorted(jobs)])]
    problems = [
        f"- `{cell}`: {timed[cell]['error']}" for cell in cells if "error" in timed.get(cell, ())
    ]
    if problems:
        parts += ["### Failed or absent", "\n".join(problems)]
    if left := sum(cell not in timed for cell in cells):
        parts.append(f"{left:,} of the {len(cells):,} cells have not been timed.")
    return "\n\n".join(parts)


def summary(figures):
    """Wall seconds / CPU seconds / peak gigabytes, or why there are none."""
    if figures["status"] != "ok":
        return figures["status"]
    return f"{figures['wall']:.3g} / {figures['cpu']:.3g} / {figures['memory'] / 1e9:.2f}"


def _row(job, routes):
    ours = [routes.get(route) for route in ("command", "api")]
    counted = {key: value for figures in ours for key, value in (figures or {}).items()}
    others = *EARLIER.values(), *PEERS.get(job, ())
    peers = [f"{peer} {summary(routes[peer])}" for peer in others if peer in routes]
    return (
        f"`{job}`",
        *(summary(figures) if figures else "" for figures in ours),
        str(counted.get("rounds", "")),
        f"{counted['bytes'] / 1e6:.2f}" if "bytes" in counted else "",
        "; ".join(peers),
    )


def _order(shape):
    return (shape.covariates, shape.sites * shape.rows) if shape else (0, 0)


def _title(shape):
    if shape is None:
        return "Start-up, the demo and IST"
    return f"{shape.sites} × {shape.rows:,} rows, {shape.covariates} covariates"


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
