"""The keys of a config, and the type of each."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from converter.mapping.config import spelling
from converter.mapping.config.document import Item, collecting, scalar
from converter.mapping.config.makers import INTEGER, integers
from converter.mapping.config.model import CHANNELS_FIRST, Config, Description, LayerSetting, Rule
from converter.mapping.config.steps import read_description, read_step
from converter.mapping.patterns import REGEX_PREFIX, Pattern

_BOOLEAN = scalar(spelling.boolean)
_EPSILON = scalar(spelling.epsilon)


def read_config(root: Item, path: str | None, layout_name: Callable[[str], str]) -> Config:
    return Config(path or root.where, path, **root.fields(_CONFIG_KEYS | option_keys(layout_name)))


def option_keys(layout_name: Callable[[str], str]) -> dict[str, Callable[[Item], Any]]:
    """These can also be given as flags, and for each job of a batch."""
    return {"layout": scalar(layout_name), **_OPTION_KEYS}


def _regex(item: Item) -> Pattern:
    return item.parsed(lambda text: Pattern(REGEX_PREFIX + text))


def _pattern(item: Item) -> Pattern:
    if isinstance(item.value, dict) and list(item.value) == ["regex"]:
        return _regex(item.value["regex"])
    return item.parsed(Pattern)


def _patterns(item: Item) -> tuple[Pattern, ...]:
    return item.each(_pattern) or (_pattern(item),)


def _along_axis(item: Item, **more: Callable[[Item], Any]) -> dict[str, Any]:
    if isinstance(item.value, str):
        return {"axis": INTEGER(item)}
    return {"axis": 0} | item.fields({"axis": INTEGER} | more)


def _rule(item: Item) -> Rule:
    given = item.fields(_RULE_KEYS)
    selectors = [key for key in ("from", "regex", "drop") if key in given]
    if len(selectors) != 1:
        raise item.error("a rule needs exactly one of `from`, `regex` and `drop`; start each rule with `- `")
    rule = Rule(
        item.where,
        sources=given[selectors[0]],
        targets=given.get("to", ()),
        drop="drop" in given,
        concat_axis=given.get("concat", {}).get("axis"),
        split_axis=given.get("split", {}).get("axis"),
        split_sizes=given.get("split", {}).get("sizes", ()),
        steps=given.get("ops", ()),
        optional=given.get("optional", False),
    )
    if rule.drop and (extra := given.keys() - {"drop", "optional"}):
        raise item.error(f"a `drop` rule takes no `{min(extra)}`")
    if problem := _inconsistency(rule):
        raise item.error(problem)
    return rule


def _inconsistency(rule: Rule) -> str | None:
    if rule.concat_axis is not None:
        if len(rule.sources) < 2 or not rule.targets:
            return "`concat` needs a list of two or more patterns in `from`, and a name in `to`"
        if len({frozenset(source.captures) for source in rule.sources}) > 1:
            return "the patterns of a `concat` must all have the same captures"
    if rule.split_axis is not None and len(rule.targets) < 2:
        return "`split` needs a list in `to`, with a name for each part"
    if rule.split_sizes and len(rule.split_sizes) != len(rule.targets):
        return f"`split` has {len(rule.split_sizes)} sizes, but `to` has {len(rule.targets)} names"
    if rule.split_axis is None and len(rule.targets) > 1:
        return "`to` is a list, which needs `split`"
    for target in rule.targets:
        if target.text.startswith(REGEX_PREFIX):
            return "`to` is a name, not a regular expression; refer to groups as {1} or {name}"
        for source in rule.sources:
            if source.text.startswith(REGEX_PREFIX) and re.search(r"\\(\d|g<)|\$\d", target.text):
                return "in `to`, refer to a group as {1} or {name}"
            if unknown := set(target.captures) - set(source.captures):
                return f"`to` uses {{{min(unknown)}}}, which {source.text!r} does not capture"
    return None


def _layers(item: Item) -> tuple[LayerSetting, ...]:
    settings = []
    with collecting() as attempt:
        for selector, value in item.mapping().items():
            with attempt:
                given = value.fields(_LAYER_KEYS) if isinstance(value.value, dict) else {"name": value.text()}
                settings.append(LayerSetting(value.where, selector, **given))
    return tuple(settings)


def _tensors(item: Item) -> dict[str, Description]:
    described = {}
    with collecting() as attempt:
        for name, value in item.mapping().items():
            with attempt:
                if not name:
                    raise value.error("a tensor needs a name")
                described[name] = read_description(value)
    if not described:
        raise item.error("`tensors` is empty, so nothing would be written")
    return described


def _norm_name(item: Item) -> str:
    if (name := item.text()).lower() in ("true", "false", "yes", "no"):
        raise item.error(
            f"this is the batch norm's name in your model, not {name}; leave it out if there is none"
        )
    return name


def _flatten(item: Item) -> tuple[int, ...] | str:
    if isinstance(item.value, str) and item.value.lower().replace("-", "_") == CHANNELS_FIRST:
        return CHANNELS_FIRST
    if isinstance(item.value, str) and item.value.lower() in ("false", "no", "off"):
        return ()
    shape = integers(item)
    if len(shape) < 2 or min(shape) < 1:
        raise item.error(
            "`flatten` is the feature map's shape with channels first, such as [512, 7, 7], or false"
        )
    return shape


_RULE_KEYS: dict[str, Callable[[Item], Any]] = {
    "from": _patterns,
    "regex": lambda item: item.each(_regex) or (_regex(item),),
    "drop": _patterns,
    "to": _patterns,
    "ops": lambda item: item.each(read_step),
    "split": lambda item: _along_axis(item, sizes=integers),
    "concat": _along_axis,
    "optional": _BOOLEAN,
}
_LAYER_KEYS: dict[str, Callable[[Item], Any]] = {
    "name": Item.text,
    "batchnorm": _norm_name,
    "batchnorm_before": _norm_name,
    "batchnorm_epsilon": _EPSILON,
    "bias": _BOOLEAN,
    "affine": _BOOLEAN,
    "flatten": _flatten,
    "unflatten": _BOOLEAN,
    "fold": _BOOLEAN,
    "stack_index": INTEGER,
    "variant": lambda item: item.text().lower(),
    "drop": _BOOLEAN,
    "expect": lambda item: {name: integers(value) for name, value in item.mapping().items()},
}
_OPTION_KEYS: dict[str, Callable[[Item], Any]] = {
    "dtype": scalar(spelling.float_dtype),
    "dequantize": _BOOLEAN,
    "fold_batchnorm": _BOOLEAN,
    "batchnorm_epsilon": _EPSILON,
    "format": Item.text,
    "max_shard_size": scalar(spelling.size),
}
_CONFIG_KEYS: dict[str, Callable[[Item], Any]] = {
    "expect": lambda item: {name: INTEGER(value) for name, value in item.mapping().items()},
    "layers": _layers,
    "tensors": _tensors,
    "rules": lambda item: item.each(_rule),
    "unmatched": scalar(
        lambda text: spelling.choice(text, ("keep", "drop", "error"), "a choice for `unmatched`")
    ),
}
