"""Judges results against their goals, and words them as Markdown."""

from typing import NamedTuple

from benchmarks.rows import CP_GOAL, MEMORY_LIMIT, OURS, peers_in

HEADER = (
    "| Row | cp | Peer | CLI | API | Peak memory | Ratio | Goal | Result |\n"
    "|---|--:|--:|--:|--:|--:|--:|---|---|"
)


class Verdict(NamedTuple):
    """The slower of the CLI and the API counts, against the fastest peer."""

    peer: float | None
    ratio: float  # the speed-up; or, for a row that is a cost, how many times as long
    goals: dict[str, bool]

    @property
    def met(self):
        return all(self.goals.values())


def judge(row, result):
    ours = max(result[name] for name in OURS if name in result)
    peer = min((result[name] for name in peers_in(result)), default=None)
    if row.tenth:
        ratio = max(result[name] / seconds for name, seconds in result["tenth"].items())
        goals = {f"≤ {row.goal:g}× as long": ratio <= row.goal}
        goals[f"≤ {row.goal:g}× the memory"] = result["peak"] <= row.goal * result["tenth_peak"]
    elif row.cost:
        ratio = ours / peer
        goals = {f"≤ {row.goal:g}× as long": ratio <= row.goal}
        if peak := result.get("peer_peak"):
            goals[f"≤ {row.goal:g}× the peer's {peak / 1e6:.0f} MB"] = result["peak"] <= row.goal * peak
    elif row.seconds_goal:
        ratio, goals = peer / ours, {f"< {row.seconds_goal:g} s": ours < row.seconds_goal}
    elif row.or_cp:
        ratio = peer / ours
        goals = {f"{row.goal:g}× or ≤ {CP_GOAL:g}× cp": ratio >= row.goal or ours <= CP_GOAL * result["cp"]}
    else:
        ratio = peer / ours
        goals = {f"{row.goal:g}×": ratio >= row.goal}
    if row.cp_goal:
        goals[f"≤ {row.cp_goal:g}× cp"] = ours <= row.cp_goal * result["cp"]
    if row.bounded:
        goals[f"{MEMORY_LIMIT / 1e6:.0f} MB"] = result["peak"] <= MEMORY_LIMIT
    return Verdict(peer, ratio, goals)


def line(row, result):
    if "failure" in result:
        return f"| {row.name} | | | | | | | | **FAILED** |"
    verdict = judge(row, result)
    times = [result.get("cp"), verdict.peer, result.get("cli"), result.get("api")]
    missed = ", ".join(goal for goal, met in verdict.goals.items() if not met)
    digits = 3 if row.job == "forward" else 2
    cells = [
        row.name,
        *("" if seconds is None else f"{seconds:.{digits}f} s" for seconds in times),
        f"{result['peak'] / 1e6:.0f} MB" if "peak" in result else "",
        f"{verdict.ratio:.{digits - 1}f}×{' as long' if row.is_a_cost else ''}",
        ", ".join(verdict.goals),
        f"**MISSED** {missed}" if missed else "met",
    ]
    return f"| {' | '.join(cells)} |"


def notes(measured):
    """For each row that races other converters: which was fastest, and which were not right."""
    for row, result in measured:
        if "left_out" in result:
            note = f"- {row.name}: the peer is {min(peers_in(result), key=result.get)}."
            wrong = ", ".join(result["left_out"])
            yield f"{note} Left out, as failing or wrong on this file: {wrong}." if wrong else note
