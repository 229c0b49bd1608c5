"""python -m benchmarks.peers.bert MODEL FOLDER: ports a BERT export by hand, and proves it."""

import sys
from pathlib import Path

import torch
from transformers import BertConfig, BertModel

from benchmarks.peers.models import WithOnnx
from benchmarks.peers.proof import require_agreement


def ported(path):
    model = WithOnnx(path)
    weights = dict(model.weights())
    del weights["embeddings.position_ids"]
    for node in model.graph.node:
        # The exporter numbers the matrices, but names each node after its layer.
        if node.op_type == "MatMul" and node.input[1] in weights:
            layer = ".".join(node.name.split("/")[1:-1])
            weights[f"{layer}.weight"] = weights.pop(node.input[1]).T
    bert = BertModel(BertConfig.from_json_file(Path(path).with_name("config.json")), add_pooling_layer=False)
    bert.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return bert.eval()


def main(model, folder):
    bert = ported(model)
    require_agreement(bert, model)
    bert.save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
