"""Write a rewrite rule, watch it fire on MiniLM, check it and measure it.

python tutorials/write_a_rule.py
nncomp compare model.onnx --plugin tutorials/write_a_rule.py
"""

import math

from huggingface_hub import hf_hub_download

import nncomp
from nncomp import workbench
from nncomp.ir.ops import Add, Attention, Constant, Reshape, Transpose
from nncomp.passes import default_pipeline, rule


@rule(Attention)
def drop_key_bias(node):
    """A bias on the keys adds one number to all of a query's scores, which softmax ignores."""
    match node.keys:
        case Transpose(
            Transpose(Reshape(Add(keys, Constant() as bias)) as heads) as inner
        ) as outer:
            # The bias must not vary from key to key, so their axis has to pass through untouched.
            untouched = inner.permutation[outer.permutation[-2]] == 1 and keys.rank == 3
            untouched = untouched and heads.shape[:2] == keys.shape[:2] and bias.rank == 1
            if untouched and node.hidden_score == -math.inf:
                plain = outer.rebuilt([inner.rebuilt([heads.rebuilt([keys])])])
                return node.rebuilt([node.queries, plain, *node.operands[2:]])


def main():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    graph = nncomp.load(path, shapes={"input_ids": (1, 32)})
    mine = default_pipeline().extended(drop_key_bias)  # it runs once attention has been recognised

    def watch(run):
        for firing in run.firings if run.name == "drop_key_bias" else ():
            print("fired on", firing.node)

    mine[:"fold_scales"].run(graph, hooks=[watch, workbench.CheckResults()])

    _, result = workbench.compare(graph, {"default": None, "with my rule": mine})
    assert result.firings["drop_key_bias"] == 6 and result.error < 1e-5
    print(result)  # expect an interval around 1: a fused addition was nearly free already


if __name__ == "__main__":
    main()
