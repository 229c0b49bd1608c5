"""A sample of ONNX's own operator cases. `scripts/node-cases` runs them all."""

from collections import Counter

import pytest

from tests.generation.node_cases import PASSED, cases, verdict


@pytest.mark.parametrize(("layout", "every"), [("pytorch", 4), ("mlx", 7), ("flax", 61), ("keras", 67)])
def test_what_is_written_passes(layout, every, tmp_path):
    counts = Counter()
    for name, case in sorted(cases().items())[::every]:
        try:
            counts[verdict(case, layout, tmp_path)] += 1
        except Exception as error:
            raise AssertionError(name) from error
    assert counts[PASSED] > counts.total() / 2
