"""What is timed, and each row's goal."""

from typing import NamedTuple

MEMORY_LIMIT = 256e6


class Row(NamedTuple):
    name: str
    input: str  # one of `inputs.recipes`, or "real"
    edit: str = "dump"  # what the peers do between loading and saving: one of `peers.edits`
    options: dict | None = (
        None  # weightport's; "@name" is a file beside the input, a float a share of its size
    )
    suffix: str = ".safetensors"
    job: str = "convert"
    goal: float = 2  # at least this many times as fast as the faster peer
    bounded: bool = False  # in no more than MEMORY_LIMIT
    cp_goal: float | None = None  # at most this many times the time of cp
    seconds_goal: float | None = None  # instead of a peer: less than this time
    tenth: str | None = None  # instead of a peer: an input a tenth the size; `goal` limits the growth
    expected: str | None = None  # the edit that gives the right output, if the peers do less than we do
    tolerance: float = 0  # zero means bit for bit

    @property
    def is_a_cost(self):
        """Whether `goal` limits how many times as long it takes, and how many times the memory."""
        return bool(self.tenth) or self.job == "load_into"


def formats(label, input, goals):
    suffixes = {"safetensors": ".safetensors", "npz": ".npz", "HDF5": ".h5"}
    return [
        Row(f"{label} → {name}", input, suffix=suffix, goal=goal, bounded=True)
        for (name, suffix), goal in zip(suffixes.items(), goals)
    ]


def rule(source="{name:**}", **fields):
    return {"config": {"rules": [{"from": source, **fields}]}}


def port(layout, suffix):
    options = {"config": "arcface-r50", "layout": layout}
    return Row(
        f"ArcFace ported to {layout} (peer: plain dump)", "arcface", "dump", options, suffix, expected=layout
    )


def growth(what, tenth, input, edit="dump", options=None, job="convert"):
    return Row(f"Ten times the {what}", input, edit, options, job=job, goal=12, tenth=tenth)


PYTORCH = {"layout": "pytorch"}
LIKE = {"like": "@ready.safetensors"}
ARCFACE_LIKE = LIKE | {"config": "arcface-r50"}
TRANSPOSE = rule(ops=["transpose"])
RULES = {
    "rename": rule("layers.{rest:**}", to="blocks.{rest}"),
    "reshape": rule(ops=[{"reshape": [-1, 32]}]),
    "squeeze": rule(ops=[{"unsqueeze": [0, 3]}, {"squeeze": [0]}]),
    "flip": rule(ops=[{"flip": [1]}]),
    "slice": rule(ops=[{"slice": {"axis": 1, "start": 8, "stop": -8}}]),
    "rearrange": rule(ops=[{"rearrange": {"pattern": "i (h d) -> h i d", "h": 8}}]),
    "split": rule(split={"axis": 1}, to=["{name}.a", "{name}.b"]),
    "concat": {
        "config": {
            "rules": [
                {
                    "from": ["{b:**}.up.weight", "{b:**}.gate.weight"],
                    "concat": {"axis": 1},
                    "to": "{b}.weight",
                }
            ],
            "unmatched": "drop",
        }
    },
}
ZOO = "150 of up to 3 MB, 40 of 3 to 25 MB, 10 of 25 to 100 MB; 60 to 450 nodes each"

ROWS = [
    *formats("ArcFace, 174 MB", "arcface", (4, 3, 2)),
    *formats("1 GB", "1GB", (8, 5, 5)),
    Row("1 GB, cast to float16", "1GB", "float16", {"dtype": "float16"}, goal=8, bounded=True),
    Row("1 GB, cast to bfloat16", "1GB", "bfloat16", {"dtype": "bfloat16"}, bounded=True),
    Row("1 GB, every matrix transposed by a rule", "1GB", "transpose", TRANSPOSE, goal=8, bounded=True),
    Row("1 GB, every matrix transposed by a layout", "1GB", "transpose", PYTORCH, goal=8, bounded=True),
    Row("1 GB in one matrix, transposed", "matrix", "transpose", TRANSPOSE, bounded=True),
    Row("3 GB of external data → safetensors", "3GB", bounded=True, cp_goal=1.25),
    *formats("50,000 tiny tensors and nodes", "tiny-50000", (1, 1, 1)),
    port("pytorch", ".safetensors"),
    port("keras", ".h5"),
    port("flax", ".safetensors"),
    port("flax-linen", ".safetensors"),
    port("mlx", ".safetensors"),
    *(Row(f"250 MB, rule: {op}", "250MB", op, options) for op, options in RULES.items()),
    Row("250 MB in five shards", "250MB", options={"max_shard_size": 0.21}, bounded=True),
    Row("100 MB in float_data", "float_data", bounded=True),
    Row("50 MB of float16 in int32_data", "int32_data", bounded=True),
    Row("Dequantise 63 MB of per-channel int8", "int8", "dequantize", {"dequantize": True}),
    Row("Dequantise 39 MB of MatMulNBits", "int4", "dequantize_nbits", PYTORCH),
    Row("Fold batch norms, 250 MB", "convs", "fold", PYTORCH | {"fold_batchnorm": True}, tolerance=1e-5),
    Row("Small model, 0.7 MB", "small", bounded=True),
    Row("Real models, one process each", "real", "with_constants", bounded=True),
    Row("inspect ArcFace (peer: onnx.load)", "arcface", job="inspect", goal=3),
    Row("diff ArcFace with its safetensors", "arcface", job="diff"),
    Row(
        "match ArcFace to a template (peer: plain dump)",
        "arcface",
        options=ARCFACE_LIKE,
        job="match",
        expected="pytorch",
    ),
    Row("ArcFace like a template (peer: plain dump)", "arcface", options=ARCFACE_LIKE, expected="pytorch"),
    Row("match 1,000 named layers to a template", "named-1000", "dump", LIKE, job="match", seconds_goal=1),
    Row("load_into ArcFace, with search and proof", "arcface", job="load_into", goal=1.5),
    Row("load_into a 1 GB decoder, with search and proof", "decoder", job="load_into", goal=1.5),
    Row(
        "refit 1 GB (peer: onnx.load, replace, onnx.save)",
        "1GB-tuned",
        suffix=".onnx",
        job="refit",
        goal=8,
        bounded=True,
    ),
    Row(f"batch of 200 models ({ZOO})", "zoo", job="batch"),
    growth("bytes (1 GB)", "100MB", "1GB"),
    growth("tensors (50,000)", "tiny-5000", "tiny-50000"),
    growth("nodes, with a layout (20,000)", "named-1000", "named-10000", options=PYTORCH),
    growth("rules (10,000)", "tiny-1000", "tiny-10000", "rename", {"config": "@rules.yaml"}),
    growth("layers of a template (10,000)", "named-1000", "named-10000", options=LIKE, job="match"),
    growth("layers of a live model (10,000)", "unnamed-1000", "unnamed-10000", job="load_into"),
]
