import random
import re

from converter.text import collapsed


def expanded(row):
    found = re.search(r"\{(.*?)\}", row)
    if not found:
        return [row]
    runs = [[int(end) for end in run.split("..")] for run in found[1].split(",")]
    numbers = [number for run in runs for number in range(run[0], run[-1] + 1)]
    return [name for n in numbers for name in expanded(f"{row[: found.start()]}{n}{row[found.end() :]}")]


def test_repeated_layers_share_a_row():
    names = [f"layers.{n}.{role}" for n in range(12) for role in ("weight", "bias")]
    assert collapsed([*names, "head.bias", "v01", "v02"]) == [
        *("layers.{0..11}.weight", "layers.{0..11}.bias"),
        *("head.bias", "v01", "v02"),
    ]


def test_rows_stand_for_just_the_names_given():
    rng = random.Random(0)
    for _ in range(200):
        names = {
            ".".join(f"{rng.choice('ab')}{rng.randrange(5)}" for _ in range(rng.randint(1, 3)))
            for _ in range(rng.randrange(80))
        }
        assert sorted(name for row in collapsed(sorted(names)) for name in expanded(row)) == sorted(names)
