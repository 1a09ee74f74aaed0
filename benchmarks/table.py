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
GPU_HEADER = (
    "| case | gpulsq | error | speed-up (target) | one read | reads (target) | others |\n"
    "|---|---|---|---|---|---|---|"
)
GPU_LEGEND = (
    "Times are warm medians. The error is relative, with columns scaled, on a sample of the "
    "problems. A speed-up is over the fastest correct peer among those that its target names. One "
    "read is the input's bytes over the card's measured bandwidth, and reads is gpulsq's time over "
    "that. Data lie on the card unless a case says otherwise."
)


def duration(seconds):
    if seconds < 1e-3:
        return f"{seconds * 1e6:.3g} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.1 else f"{seconds * 1e3:.0f} ms"


def time_or_note(outcome):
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


def _comparison(case, outcomes, sizes):
    """The first four cells and the last. Targets are judged at full size only."""
    (_, ours), *others = outcomes.items()
    judge = sizes == case.shape
    first = [
        case.name if judge else f"{case.name}, run at {sizes}",
        time_or_note(ours),
        "" if ours.error is None else f"{ours.error:.0e}",
        "; ".join(_speedup(case, outcomes, ours, t, judge) for t in case.targets or [None]),
    ]
    return first, "; ".join(f"{name} {time_or_note(outcome)}" for name, outcome in others)


def row(case, outcomes, rates, input_bytes, sizes):
    """`outcomes` is keyed by contender, ours first."""
    ours, (first, others) = next(iter(outcomes.values())), _comparison(case, outcomes, sizes)
    floor = (
        rates and input_bytes and rates.floor(input_bytes + ours.output_bytes, case.flops(*sizes))
    )
    workspace = _workspace(ours.workspace, case.workspace and case.workspace(input_bytes))
    return f"| {' | '.join([*first, duration(floor) if floor else '', workspace, others])} |"


def gpu_row(case, outcomes, rates, input_bytes, sizes):
    ours, (first, others) = next(iter(outcomes.values())), _comparison(case, outcomes, sizes)
    one_read, reads = input_bytes / rates.bandwidth, ""
    if one_read and ours.seconds is not None:
        reads = f"{ours.seconds / one_read:.3g}"
        if case.most_reads:
            met = ours.seconds <= case.most_reads * one_read and not ours.wrong
            verdict = ", met" if met else ", MISSED"
            reads += f" ({case.most_reads:g}{verdict if sizes == case.shape else ''})"
    return f"| {' | '.join([*first, duration(one_read) if one_read else '', reads, others])} |"
