import numpy as np
import pytest

import converter
from tests.support.models import assert_identical, model_bytes

WEIGHTS = {name: np.arange(6.0).reshape(2, 3) + at for at, name in enumerate(["a.0.w", "a.1.w", "b.0.w"])}


def planned(*rules, **config):
    return converter.convert(model_bytes(WEIGHTS), config={"rules": rules, **config}, dry_run=True).plan


def test_the_first_rule_wins_whatever_its_prefix():
    plan = planned({"from": "{x}.1.w", "to": "first"}, {"from": "a.{i}.w", "to": "second{i}"})
    assert list(plan.entries) == ["second0", "first", "b.0.w"]


def test_no_rule_sees_the_output_of_another():
    plan = planned({"from": "a.0.w", "to": "a.1.w"}, {"from": "a.1.w", "to": "a.0.w"}, unmatched="drop")
    assert_identical(plan.tensors, {"a.1.w": WEIGHTS["a.0.w"], "a.0.w": WEIGHTS["a.1.w"]})
    assert plan.unwritten() == {"b.0.w": "matched by no rule"}


def test_concat_then_split_then_ops_in_the_order_of_the_rule():
    rule = {
        "from": ["b.0.w", "a.0.w"],
        "concat": 1,
        "split": {"axis": 0},
        "ops": ["transpose"],
        "to": ["x", "y"],
    }
    plan = planned(rule, {"drop": "a.1.w"})
    joined = np.hstack([WEIGHTS["b.0.w"], WEIGHTS["a.0.w"]])
    assert_identical(plan.tensors, {"x": joined[:1].T, "y": joined[1:].T})
    assert plan.entries["x"].sources == ("b.0.w", "a.0.w")


@pytest.mark.parametrize(
    ("rules", "problem"),
    [
        ([{"drop": "a.0.v"}], "matches nothing; did you mean 'a.0.w'"),
        ([{"drop": "z.{i}.w"}], "matches nothing; did you mean"),
        ([{"drop": "a.*"}], "no wildcard"),
        ([{"drop": "a.{x:**}"}, {"drop": "a.0.w"}], r"taken by the rule at config\['rules'\]\[0\]"),
        ([{"from": "a.{i}.w", "to": "w"}], "'a.1.w' and 'a.0.w' would both be written as 'w'"),
        ([{"from": "a.0.w", "to": "b.0.w"}], "both be written"),
        ([{"from": "a.0.w", "split": 0, "to": ["x", "x"]}], "both be written"),
        ([{"from": ["a.{i}.w", "b.{i}.w"], "concat": 0, "to": "c{i}"}], "'a.1.w'.*no partner"),
        ([{"from": "a.0.w", "split": 1, "to": ["x", "y"]}], "does not divide"),
        ([{"from": "a.0.w", "ops": [{"slice": {"stop": 3}}]}], "only length 2"),
        ([{"from": "a.0.w", "ops": [{"slice": {"start": 2}}]}], "nothing would be left"),
        ([{"from": "a.0.w", "ops": ["transpose"] * 65}], "limit of 64"),
        ([{"from": "a.0.w{x:**}", "to": "{x}"}], "empty"),
        ([{"drop": "{x:**}"}], "no weights are left"),
    ],
)
def test_problem(rules, problem):
    with pytest.raises(converter.ConfigError, match=problem):
        planned(*rules)


def test_all_problems_come_together_with_their_lines_before_anything_is_written(tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        "rules:\n"
        "  - drop: absent\n"
        "  - {from: a.0.w, ops: [{reshape: [4]}]}\n"
        "  - {from: a.1.w, to: b.0.w}\n"
        "unmatched: error\n"
    )
    with pytest.raises(converter.ConfigError) as caught:
        converter.convert(model_bytes(WEIGHTS), tmp_path / "out.npz", config=config)
    places = [problem.removeprefix(str(config)).partition(" ")[0] for problem in caught.value.problems]
    assert places == [":2:", ":3:", ":4:", ":"]
    assert list(tmp_path.iterdir()) == [config]
