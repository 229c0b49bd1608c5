import pytest

from converter.mapping.patterns import Pattern, is_allowed


@pytest.mark.parametrize(
    ("pattern", "name", "captures"),
    [
        ("a.b", "a.b", {}),
        ("a.b", "axb", None),
        ("a.b", "a.b.c", None),
        ("a.{x}", "a.b", {"x": "b"}),
        ("a.{x}", "z.b", None),
        ("a.{x}", "a.b.c", None),
        ("a.{x}", "a.b/c", None),
        ("a.{x}", "a.", None),
        ("l{i:int}.{p}", "l007.w", {"i": "007", "p": "w"}),
        ("l{i:int}", "l٣", None),
        ("l{i:int}", "l1\n", None),
        ("{x:**}.w", "a/b.\n.w", {"x": "a/b.\n"}),
        ("{x}.{x}", "a.a", {"x": "a"}),
        ("{x}.{x}", "a.b", None),
        ("{{a}}({x})", "{a}(b)", {"x": "b"}),
        (r"regex:(?P<n>\d+)_(a)?", "12_", {"n": "12", "1": "12", "2": ""}),
        ("regex:a|b", "ab", None),
    ],
)
def test_match(pattern, name, captures):
    assert Pattern(pattern).match(name) == captures


def test_fill_takes_captures_as_text():
    assert Pattern("{{{x}}}.{x}").fill({"x": r"\1{y}"}) == r"{\1{y}}.\1{y}"


@pytest.mark.parametrize(
    ("text", "cause"), [("{a", "stray"), ("{}", "stray"), ("{a:*}", "no capture"), ("regex:(", "regular")]
)
def test_malformed(text, cause):
    with pytest.raises(ValueError, match=cause):
        Pattern(text)


@pytest.mark.parametrize(
    "pattern", ["pooler", "pooler.*", "*.dense", "pooler.{x}.weight", "{x:**}.weight", r"regex:pool\w+"]
)
def test_an_allowance_covers_a_key_or_a_module_above_it(pattern):
    assert is_allowed("pooler.dense.weight", ["other", pattern])
    assert not is_allowed("pool.densest.bias", [pattern])
