"""Outcomes as rows of a Markdown table."""

HEADER = (
    "| case | gpulsq | error | speed-up (target) | floor | workspace (limit) | others |\n"
    "|---|---|---|---|---|---|---|"
)
LEGEND = (
    "Times are warm medians. The error is relative, with columns scaled, on a sample of the "
    "problems. A speed-up is over the fastest peer with a correct answer, or over the peer that "
    "its target names. The floor is the larger of bytes over bandwidth and operations over the "
    "matmul rate."
)


def duration(seconds):
    if seconds < 1e-3:
        return f"{seconds * 1e6:.3g} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.1 else f"{seconds * 1e3:.0f} ms"


def _time(outcome):
    if outcome.seconds is None:
        return outcome.note.replace("|", "/")
    return duration(outcome.seconds) + (f" (WRONG: {outcome.error:.0e})" if outcome.wrong else "")


def rival(case, outcomes, against=()):
    """The fastest correct contender among `against` or, by default, among the peers.

    A target that names its rivals keeps them as its yardstick when none of them is correct.
    """
    names = against or [c.name for c in case.contenders if c.role == "peer"]
    timed = [name for name in names if name in outcomes and outcomes[name].seconds is not None]
    correct = [name for name in timed if not outcomes[name].wrong]
    candidates = correct or (timed if against else [])
    return min(candidates, key=lambda name: outcomes[name].seconds, default=None)


def _speedup(case, outcomes, ours, target, judge):
    name = rival(case, outcomes, target.against if target else ())
    if name is None or ours.seconds is None:
        return f"none ({target.speedup:g}x)" if target else "none"
    ratio = outcomes[name].seconds / ours.seconds
    if target is None:
        return f"{ratio:.3g}x {name}"
    verdict = ", met" if ratio >= target.speedup and not ours.wrong else ", MISSED"
    return f"{ratio:.3g}x {name} ({target.speedup:g}x{verdict if judge else ''})"


def _workspace(used, limit):
    if used is None:
        return ""
    if limit is None:
        return f"{used / 1e6:.0f} MB"
    return f"{used / 1e6:.0f} MB ({limit / 1e6:.0f}{', MISSED' if used > limit else ''})"


def row(case, outcomes, rates, input_bytes, sizes):
    """`outcomes` is keyed by contender, ours first. Targets are judged at full size only."""
    (_, ours), *others = outcomes.items()
    judge = sizes == case.shape
    floor = (
        rates and input_bytes and rates.floor(input_bytes + ours.output_bytes, case.flops(*sizes))
    )
    cells = [
        case.name if judge else f"{case.name}, run at {sizes}",
        _time(ours),
        "" if ours.error is None else f"{ours.error:.0e}",
        "; ".join(_speedup(case, outcomes, ours, t, judge) for t in case.targets or [None]),
        duration(floor) if floor else "",
        _workspace(ours.workspace, case.workspace and case.workspace(input_bytes)),
        "; ".join(f"{name} {_time(outcome)}" for name, outcome in others),
    ]
    return f"| {' | '.join(cells)} |"
