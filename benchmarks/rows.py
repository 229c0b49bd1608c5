"""What is timed, and each row's goal."""

from typing import NamedTuple

from benchmarks.peers.converters import CONVERTERS
from benchmarks.peers.models import READERS

MEMORY_LIMIT = 256e6
CP_GOAL = 1.25
OURS = ("cli", "api")


def peers_in(contenders):
    return [name for name in (*READERS, *CONVERTERS, "by hand") if name in contenders]


class Row(NamedTuple):
    name: str
    input: str  # one of `inputs.recipes`, or "real"
    edit: str = "dump"  # what the peers do between loading and saving: one of `peers.edits`
    options: dict | None = (
        None  # weightport's; "@name" is a file beside the input, a float a share of its size
    )
    suffix: str = ".safetensors"
    job: str = "convert"
    goal: float = 2  # at least this many times as fast as the fastest peer
    bounded: bool = False  # in no more than MEMORY_LIMIT
    cp_goal: float | None = None  # at most this many times the time of cp
    or_cp: bool = False  # within CP_GOAL is as good as `goal`
    cost: bool = False  # `goal` limits the time and the memory, as multiples of the peer's
    seconds_goal: float | None = None  # instead of `goal`: less than this time
    tenth: str | None = None  # instead of a peer: an input a tenth the size; `goal` limits the growth
    tolerance: float = 0  # zero means bit for bit

    @property
    def is_a_cost(self):
        """Whether `goal` limits how many times as long it takes, and how many times the memory."""
        return bool(self.tenth) or self.cost

    @property
    def needs_real_models(self):
        return self.input in ("real", "real-copies")


def formats(label, input, goals):
    suffixes = {"safetensors": ".safetensors", "npz": ".npz", "HDF5": ".h5"}
    return [
        Row(f"{label} → {name}", input, suffix=suffix, goal=goal, bounded=True)
        for (name, suffix), goal in zip(suffixes.items(), goals)
    ]


def rule(source="{name:**}", **fields):
    return {"config": {"rules": [{"from": source, **fields}]}}


def edited(*fields, **more):
    """A row in which both sides do more than copy."""
    return Row(*fields, goal=3, or_cp=True, **more)


def port(layout, suffix):
    options = {"config": "arcface-r50", "layout": layout}
    return edited(f"ArcFace ported to {layout}", "arcface", layout, options, suffix)


def refit(name, edit, options=None):
    return Row(name, "1GB-tuned", edit, options, ".onnx", "refit", goal=8, bounded=True)


def proved(name, input, job, options=None):
    return Row(name, input, options=options, job=job, goal=1.5, cost=True)


def generated(label, input):
    options = PYTORCH | {"proof": False}
    return [
        Row(f"generate {label}, without proof", input, options=options, job="generate"),
        Row(
            f"Forward pass of the generated {label}",
            input,
            options=options,
            job="forward",
            goal=1.1,
            cost=True,
        ),
    ]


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
    *formats("ArcFace, 174 MB", "arcface", (4, 4, 3)),
    *formats("1 GB", "1GB", (8, 8, 8)),
    Row("1 GB, cast to float16", "1GB", "float16", {"dtype": "float16"}, goal=8, bounded=True),
    Row("1 GB, cast to bfloat16", "1GB", "bfloat16", {"dtype": "bfloat16"}, bounded=True),
    Row("1 GB, every matrix transposed by a rule", "1GB", "transpose", TRANSPOSE, goal=8, bounded=True),
    Row("1 GB, every matrix transposed by a layout", "1GB", "transpose", PYTORCH, goal=8, bounded=True),
    Row("1 GB in one matrix, transposed", "matrix", "transpose", TRANSPOSE, goal=8, bounded=True),
    Row("3 GB of external data → safetensors", "3GB", bounded=True, cp_goal=CP_GOAL),
    *formats("50,000 tiny tensors and nodes", "tiny-50000", (2, 3, 3)),
    port("pytorch", ".safetensors"),
    port("keras", ".h5"),
    port("flax", ".safetensors"),
    port("flax-linen", ".safetensors"),
    port("mlx", ".safetensors"),
    *(edited(f"250 MB, rule: {op}", "250MB", op, options) for op, options in RULES.items()),
    Row("250 MB in five shards", "250MB", options={"max_shard_size": 0.21}, bounded=True),
    Row("100 MB in float_data", "float_data", bounded=True),
    Row("50 MB of float16 in int32_data", "int32_data", bounded=True),
    edited("Dequantise 63 MB of per-channel int8", "int8", "dequantize", {"dequantize": True}),
    edited("Dequantise 39 MB of MatMulNBits", "int4", "dequantize_nbits", PYTORCH),
    edited("Fold batch norms, 250 MB", "convs", "fold", PYTORCH | {"fold_batchnorm": True}, tolerance=1e-5),
    Row("Small model, 0.7 MB", "small", bounded=True),
    Row("Real models, one process each", "real", "with_constants", bounded=True),
    Row("inspect ArcFace (peer: onnx.load)", "arcface", job="inspect", goal=3),
    Row("diff ArcFace with its safetensors", "arcface", job="diff", goal=3),
    Row("match ArcFace to a template", "arcface", "pytorch", ARCFACE_LIKE, job="match"),
    edited("ArcFace like a template", "arcface", "pytorch", ARCFACE_LIKE),
    Row("match 1,000 named layers to a template", "named-1000", "dump", LIKE, job="match", seconds_goal=1),
    proved("load_into ArcFace, with search and proof", "arcface", "load_into"),
    proved("load_into a 1 GB decoder, with search and proof", "decoder", "load_into"),
    proved("MiniLM like a Hugging Face config, with proof", "minilm", "pretrained", {"like": "@config.json"}),
    *generated("ArcFace", "arcface"),
    *generated("MiniLM", "minilm"),
    proved("generate ArcFace, with proof", "arcface", "generate", PYTORCH),
    proved("generate MiniLM, with proof", "minilm", "generate", PYTORCH),
    refit("refit 1 GB", "dump"),
    refit("refit 1 GB through a config that transposes", "transpose", TRANSPOSE),
    Row(f"batch of 200 models ({ZOO})", "zoo", job="batch"),
    Row("batch of 200 small real models", "real-copies", "with_constants", job="batch"),
    growth("bytes (1 GB)", "100MB", "1GB"),
    growth("tensors (50,000)", "tiny-5000", "tiny-50000"),
    growth("nodes, with a layout (20,000)", "named-1000", "named-10000", options=PYTORCH),
    growth("rules (10,000)", "tiny-1000", "tiny-10000", "rename", {"config": "@rules.yaml"}),
    growth("layers of a template (10,000)", "named-1000", "named-10000", options=LIKE, job="match"),
    growth("layers of a live model (10,000)", "unnamed-1000", "unnamed-10000", job="load_into"),
]
