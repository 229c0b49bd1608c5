"""Judges results against their goals, and words them as Markdown."""

from typing import NamedTuple

from benchmarks.peers.models import READERS
from benchmarks.rows import MEMORY_LIMIT

HEADER = (
    "| Row | cp | Peer | CLI | API | Peak memory | Ratio | Goal | Result |\n"
    "|---|--:|--:|--:|--:|--:|--:|---|---|"
)


class Verdict(NamedTuple):
    """The slower of the CLI and the API counts, against the faster of the peers."""

    peer: float | None
    ratio: float | None  # the speed-up; or, for a row that is a cost, how many times as long
    goals: dict[str, bool]

    @property
    def met(self):
        return all(self.goals.values())


def judge(row, result):
    ours = max(result[name] for name in ("cli", "api") if name in result)
    peer = min((result[name] for name in READERS if name in result), default=None)
    if row.tenth:
        ratio = max(result[name] / seconds for name, seconds in result["tenth"].items())
        goals = {f"≤ {row.goal:g}× as long": ratio <= row.goal}
        goals[f"≤ {row.goal:g}× the memory"] = result["peak"] <= row.goal * result["tenth_peak"]
    elif row.job == "load_into":
        ratio = ours / peer
        goals = {
            f"≤ {row.goal:g}× as long": ratio <= row.goal,
            f"≤ {row.goal:g}× the peer's {result['peer_peak'] / 1e6:.0f} MB": result["peak"]
            <= row.goal * result["peer_peak"],
        }
    elif row.seconds_goal:
        ratio, goals = None, {f"< {row.seconds_goal:g} s": ours < row.seconds_goal}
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
    cells = [
        row.name,
        *("" if seconds is None else f"{seconds:.2f} s" for seconds in times),
        f"{result['peak'] / 1e6:.0f} MB",
        "" if verdict.ratio is None else f"{verdict.ratio:.1f}×{' as long' if row.is_a_cost else ''}",
        ", ".join(verdict.goals),
        f"**MISSED** {missed}" if missed else "met",
    ]
    return f"| {' | '.join(cells)} |"
