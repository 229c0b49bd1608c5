"""Runs the chosen rows. The exit status is 1 if one failed; a missed goal is only marked."""

import json
import sys
from fnmatch import fnmatchcase

from benchmarks import ROOT, publishing, table
from benchmarks.arguments import parse
from benchmarks.checks import Failure
from benchmarks.commands import Command, Setup
from benchmarks.environments import TORCH, equip_pytorch_peers, weightport_python
from benchmarks.measuring import execute, measure
from benchmarks.rows import ROWS


def main(arguments=None):
    args = parse(arguments)
    rows = [row for row in ROWS if (args.models or not row.needs_real_models) and _chosen(row, args.only)]
    if not rows and not args.publish:
        sys.exit("No row matches. The rows are:\n" + "\n".join(row.name for row in ROWS))
    if args.publish and (args.scale != 1 or not publishing.can_publish()):
        sys.exit(f"--publish needs scale 1, and {publishing.START} and {publishing.END} in {publishing.PAGE}")
    args.work.mkdir(parents=True, exist_ok=True)
    jobs = {row.job for row in rows}
    if jobs & {"generate", "forward", "pretrained"}:
        equip_pytorch_peers(args.work)
    extras = [TORCH] * any(row.job == "load_into" or row.cost for row in rows)
    extras += ["transformers"] * ("pretrained" in jobs) + ["matplotlib"] * args.publish
    python = args.python or weightport_python(args.work, extras)
    setup = Setup(args.work, python, args.scale, args.runs, args.models)
    _warm_imports(setup)

    store = args.work / f"results-x{args.scale:g}.json"
    results = json.loads(store.read_text()) if store.exists() else {}
    print(table.HEADER, flush=True)
    for row in rows:
        try:
            results[row.name] = measure(row, setup) | {"runs": args.runs}
        except Failure as failure:
            results[row.name] = {"failure": str(failure)}
            print(f"{row.name}: {failure}", file=sys.stderr)
        store.write_text(json.dumps(results, indent=1))
        print(table.line(row, results[row.name]), flush=True)

    measured = [(row, results[row.name]) for row in (ROWS if args.publish else rows) if row.name in results]
    print(*table.notes(measured), sep="\n")
    if failed := [row.name for row, result in measured if "failure" in result]:
        sys.exit("FAILED: " + "; ".join(failed))
    if args.publish:
        if absent := [row.name for row in ROWS if row.name not in results and not row.needs_real_models]:
            sys.exit("Nothing is published until these have run: " + "; ".join(absent))
        publishing.publish(measured, setup)


def _chosen(row, patterns):
    return any(fnmatchcase(row.name.lower(), f"*{pattern.lower()}*") for pattern in patterns or [""])


def _warm_imports(setup):
    peers = "import onnx, onnx_ir, h5py, safetensors.numpy, benchmarks.peers.edits"
    execute(Command([sys.executable, "-c", peers], str(ROOT)), setup)
    execute(Command([setup.python, "-c", "import converter.cli, h5py, yaml"]), setup)


if __name__ == "__main__":
    main()
