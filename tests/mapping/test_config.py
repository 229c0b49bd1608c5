import json

import numpy as np
import pytest

import converter
from converter.frameworks import layout_name
from converter.mapping.config import load_config, spelling

TYPED = (
    "layout: PyTorch\ndtype: FP16\nmax-shard-size: 2gb\nrules:\n  - from: 0123\n    to: 1e-5\n  - drop: no\n"
)
AS_DATA = {
    "layout": "torch",
    "dtype": "half",
    "max_shard_size": 2e9,
    "rules": [{"from": "0123", "to": "1e-5"}, {"drop": "no"}],
}
# Nine levels of nine aliases each.
LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(tmp_path / "c.yaml", layout_name, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        TYPED,
        TYPED.replace("\n", "\r\n"),
        TYPED.encode("utf-8-sig"),
        TYPED.encode("utf-16"),
        f"---\n{TYPED}---\n",
        json.dumps(AS_DATA, indent="\t"),
        json.dumps(AS_DATA, separators=(",", ":")),
    ],
    ids=["plain", "CRLF", "BOM", "UTF-16", "markers", "JSON with tabs", "tight JSON"],
)
def test_as_people_type_it(content, read):
    config = read(content)
    assert (config.layout, config.dtype, config.max_shard_size) == ("pytorch", "float16", 2 * 10**9)
    assert [pattern.text for rule in config.rules for pattern in rule.sources + rule.targets] == [
        "0123",
        "1e-5",
        "no",
    ]


def test_options_override_the_config(read):
    config = read(TYPED, dtype=np.float32, layout=None)
    assert (config.dtype, config.layout) == ("float32", "pytorch")
    assert load_config({"dtype": np.float16}).dtype == "float16"


def test_anchors_and_merges(read):
    config = read("rules:\n  - &base {from: a, ops: [transpose]}\n  - {<<: *base, from: b}\n")
    assert [(rule.sources[0].text, len(rule.steps)) for rule in config.rules] == [("a", 1), ("b", 1)]


@pytest.mark.parametrize(
    ("text", "size"), [("500 MB", 5 * 10**8), ("1.5GiB", 3 << 29), ("1_000", 1000), ("2k", 2000)]
)
def test_sizes(text, size):
    assert spelling.size(text) == size


@pytest.mark.parametrize(
    ("content", "line", "remedy"),
    [
        ("rules:\n\t- drop: a\n", 2, "indent with spaces"),
        ("rules:\n  - drop: {x}.weight\n", 2, "in quotes"),
        ("rules:\n  - drop: {x:**}\n", 2, "in quotes"),
        ("rules:\n  - drop: [a.{i}.b]\n", 2, "in quotes"),
        ("rules:\n  - drop: *.bias\n", 2, "no wildcard"),
        ('rules:\n  - regex: "a\\.b"\n', 2, "single quotes"),
        ("\nrule: []\n", 2, "did you mean 'rules'"),
        ("rules:\n  - from: a\n    ops: [transpos]\n", 3, "did you mean 'transpose'"),
        ("rules:\n  - from: a\n    ops: [{cast: flaot16}]\n", 3, "did you mean 'float16'"),
        ("rules:\n  - from: a\n    ops: [{flip: [0], cast: f16}]\n", 3, "one op"),
        ("rules:\n  - from: a\n    ops: [{flip: {axes: 0, axis: 1}}]\n", 3, "one list"),
        ("rules:\n  - from: a\n    to: '{i}'\n", 2, "does not capture"),
        ("rules:\n  - from: a\n    to: [b, c]\n", 2, "needs `split`"),
        ("rules:\n  - to: a\n", 2, "exactly one of"),
        ("dtype:fp16\n", 1, "add a space"),
        ("dtype: fp16\ndtype: bf16\n", 2, "twice"),
        ("dtype: int8\n", 1, "float16, bfloat16"),
        ("layout: pytroch\n", 1, "did you mean 'pytorch'"),
        ("max_shard_size: big\n", 1, "such as 2GB"),
        ("max_shard_size: 0\n", 1, "such as 2GB"),
        ("dtype: f16\n---\ndtype: f32\n", 3, "second YAML document"),
        ("rules: &loop [*loop]\n", 1, "no earlier anchor"),
        ("rules: !!python/object/apply:os.getcwd [x]\n", 1, "pairs"),
        pytest.param("[" * 40 + "]" * 40, 1, "limit of 32", id="depth"),
        pytest.param("[" * 100_000, 1, "nesting", id="great depth"),
        pytest.param(LAUGHS, 7, "aliases expand past the limit", id="aliases"),
        pytest.param(f"a: &a {'x' * 100_000}\nb: [{'*a,' * 9999}]", 2, "aliases expand", id="long alias"),
    ],
)
def test_a_mistake_gets_its_line_and_remedy(content, line, remedy, read):
    with pytest.raises(converter.ConfigError, match=f"c.yaml:{line}: .*{remedy}"):
        read(content)


@pytest.mark.parametrize(("content", "cause"), [(b"# nothing\n", "empty"), (b"dtype: \xe9\n", "not UTF-8")])
def test_unreadable(content, cause, read):
    with pytest.raises(converter.ConfigError, match=f"c.yaml: .*{cause}"):
        read(content)


def test_size_limit(read):
    with pytest.raises(converter.ConfigError, match="past the limit"):
        read(bytes((32 << 20) + 1))


def test_missing_file():
    with pytest.raises(converter.ConfigError, match=r"absent\.yaml: there is no such config"):
        load_config("absent.yaml")


def test_python_data_that_contains_itself():
    rules = []
    rules.append(rules)
    with pytest.raises(converter.ConfigError, match="limit of 32"):
        load_config({"rules": rules})


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        ({"layers": {"Conv#0": {"batchnorm": False}}}, "batch norm's name"),
        ({"rules": [{"regex": "(a)", "to": r"x.\1"}]}, "{1}"),
    ],
)
def test_habits_from_other_tools_are_corrected(config, remedy):
    with pytest.raises(converter.ConfigError) as caught:
        load_config(config)
    assert remedy in str(caught.value)
