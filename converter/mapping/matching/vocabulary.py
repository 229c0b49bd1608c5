"""What the words in a layer's name say. These are the field's common terms, and no model's own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

ATTENTION_ROLES = ("query", "key", "value")
DIRECTION_ROLES = ("forward", "backward")

_ROLE_WORDS = {
    "query": "q query queries wq qproj",
    "key": "k key keys wk kproj",
    "value": "v value values wv vproj",
    "attention output": "o out output wo oproj",
    "gate": "gate gating",
    "up": "up",
    "forward": "forward fwd fw",
    "backward": "backward bwd bw reverse rev",
}
_ROLE_OF = {word: role for role, text in _ROLE_WORDS.items() for word in text.split()}
_SHORTCUT_WORDS = {"shortcut", "skip", "downsample", "identity", "bypass", "sc", "ds"}
_SIDE_WORDS = {
    "encoder side": {"src", "source", "enc", "encoder"},
    "decoder side": {"tgt", "trg", "target", "dec", "decoder"},
}
_KIND_WORDS = {
    "embedding": "emb embed embedding embeddings wte wpe table",
    "linear": "fc linear dense proj head classifier",
    "conv": "conv convolution",
    "prelu": "prelu relu lu act activation",
    "norm": "bn norm ln gn rms normalization layernorm batchnorm groupnorm rmsnorm batch",
}
_KIND_OF = {word: kind for kind, text in _KIND_WORDS.items() for word in text.split()}
# Each scale orders sibling modules. "*" stands for a name with none of that scale's words.
_SCALES = [
    [set(rank.split()) for rank in scale]
    for scale in (
        (
            "in input first stem initial entry emb embed embedding embeddings",
            "*",
            "out output last final head top classifier logits",
        ),
        ("pre before", "post after"),
        ("first", "second", "third", "fourth"),
        ("self", "*"),
        ("attn attention att sa mha self", "cross", "ff ffn mlp feedforward feed"),
        ("enc encoder encoders encode", "mid middle bottleneck bridge", "dec decoder decoders decode"),
        ("src source", "tgt target trg"),
        ("squeeze reduce", "excite"),
    )
]
# In conv2d, 3x3 and dense#2, the digits do not count anything.
_NOT_A_NUMBER = r"\d+(?:x\d+)+|[123][dD](?![a-z])|#\d+"
_TOKEN = re.compile(rf"{_NOT_A_NUMBER}|\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+")
_BOUNDARY = re.compile(r"[./]|(?<=\d)_|_(?=\d+(?:[._/]|$))")


@lru_cache(maxsize=1 << 16)
def tokens(name: str) -> tuple[str, ...]:
    return tuple(token.lower() for token in _TOKEN.findall(name))


def words(name: str) -> set[str]:
    return {token for token in tokens(name) if not token.isdecimal()}


def segments(path: str) -> list[str]:
    """The modules on a path. A flat name such as `layer1_0_conv1` is cut at its numbers."""
    return [segment for segment in _BOUNDARY.split(path) if segment]


def numbering(segment: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """What numbered siblings have in common, and this one's numbers."""
    parts = tokens(segment)
    stem = tuple("" if part.isdecimal() else part for part in parts)
    return stem, tuple(int(part[:18]) for part in parts if part.isdecimal())


def roles(path: str) -> set[str]:
    """The parts that a name claims to play in the dataflow."""
    named = [segment for segment in segments(path) if words(segment)]
    found = {_ROLE_OF[word] for word in words(named[-1]) if word in _ROLE_OF} if named else set()
    if len(found & set(ATTENTION_ROLES)) > 1:
        found -= set(ATTENTION_ROLES)
    nearby = {word for segment in named[-2:] for word in words(segment)}
    found |= {_ROLE_OF[word] for word in nearby if _ROLE_OF.get(word) in DIRECTION_ROLES}
    found |= {side for side, terms in _SIDE_WORDS.items() if terms & words(path)}
    return found | ({"shortcut"} if nearby & _SHORTCUT_WORDS else set())


def fused_roles(path: str) -> tuple[str, ...]:
    """The projections that a name such as `qkv`, `to_kv` or `in_proj` says it holds, in order."""
    leaf = tokens(path.rpartition(".")[2])
    for word in leaf:
        if re.fullmatch(r"w?[qkv]{2,3}", word) and len(set(word)) == len(word):
            return tuple(_ROLE_OF[letter] for letter in word.removeprefix("w"))
    spelt = tuple(_ROLE_OF[word] for word in leaf if _ROLE_OF.get(word) in ATTENTION_ROLES)
    if len(spelt) > 1:
        return spelt
    return ATTENTION_ROLES if leaf == ("in", "proj") else ()


def hinted_kind(path: str) -> str | None:
    """The family of layer that the last telling word of a name suggests."""
    return next(
        (_KIND_OF[word] for word in reversed(tokens(path.rpartition(".")[2])) if word in _KIND_OF), None
    )


def tag(path: str) -> tuple[str, ...]:
    """A name without its kind: `skip_conv` and `skip_bn` have the same."""
    return tuple(token for token in tokens(path) if token not in _KIND_OF)


def ranks(segment: str) -> Sequence[int | None]:
    """Where a name stands on each scale."""
    own = words(segment)
    return [_rank(own, scale) for scale in _SCALES]


def _rank(own: set[str], scale: Sequence[set[str]]) -> int | None:
    hits = [rank for rank, terms in enumerate(scale) if own & terms]
    if not hits:
        hits = [rank for rank, terms in enumerate(scale) if "*" in terms]
    if len(hits) == 1:
        return hits[0]
    # `cross_attn` is first of all `cross`.
    return next((rank for rank in hits if "cross" in own & scale[rank]), None)
