"""Time padded batches of real sentences, against full batches and against ONNX Runtime.

python benchmarks/padding.py [minilm] [cross-encoder] [HUGGING_FACE_CLASSIFIER ...]

The sentences are those of Python's own reference manual, in batches of 32 as they come. A full
batch has as many tokens, in sequences of the mean length.
"""

import re
import statistics
import sys
import time
import warnings
from pathlib import Path
from pydoc_data import topics

import numpy as np
import onnxruntime
import torch
import transformers

import nncomp
from nncomp.passes import default_pipeline

NAMES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
FOLDER, BATCH, BATCHES, TURNS = Path.home() / ".cache" / "nncomp-zoo" / "padding", 32, 4, 5
PROSE = " ".join(" ".join(topics.topics.values()).split())
SENTENCES = [x for x in re.split(r"(?<=[a-z][.?!]) ", PROSE) if 20 < len(x) < 900 and x.isascii()]


class Job(torch.nn.Module):
    """Mean pooling as sentence-transformers has it, or else a classifier's logits."""

    def __init__(self, name):
        super().__init__()
        self.pools = name.startswith("sentence-transformers")
        auto = "AutoModel" if self.pools else "AutoModelForSequenceClassification"
        self.model = getattr(transformers, auto).from_pretrained(name)

    def forward(self, input_ids, attention_mask):
        y = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        if not self.pools:
            return y
        weights = attention_mask.unsqueeze(-1).float()
        return torch.nn.functional.normalize((y * weights).sum(1) / weights.sum(1).clamp(min=1e-9))


def exported(name, example):
    if not (path := FOLDER / f"{name.replace('/', '--')}.onnx").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        axes = {key: {0: "batch", 1: "length"} for key in example}
        tensors = tuple(map(torch.from_numpy, example.values()))
        with warnings.catch_warnings(action="ignore"):
            options = {"input_names": list(example), "dynamic_axes": axes, "dynamo": False}
            torch.onnx.export(Job(name).eval(), tensors, path, **options)
    return path


def filled(batch):
    length = round(batch["attention_mask"].sum() / BATCH)
    ids = np.resize(batch["input_ids"][batch["attention_mask"] == 1], (BATCH, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def rates(jobs):
    """Real tokens a second. The jobs take turns, so that they meet the same noise."""
    seconds = {name: [] for name in jobs}
    for _ in range(TURNS):
        for name, (run, batches) in jobs.items():
            time.sleep(0.05)  # until the other engine's threads stop spinning
            start = time.perf_counter()
            for batch in batches:
                run(batch)
            seconds[name].append(time.perf_counter() - start)
    tokens = {name: sum(x["attention_mask"].sum() for x in job[1]) for name, job in jobs.items()}
    return {name: tokens[name] / statistics.median(seconds[name]) for name in jobs}


def measure(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chosen = np.random.default_rng(0).permutation(len(SENTENCES))[: BATCH * BATCHES]
    options = {"padding": True, "truncation": True, "return_token_type_ids": False}
    texts = ([SENTENCES[at] for at in rows] for rows in chosen.reshape(-1, BATCH))
    batches = [dict(tokenizer(x, return_tensors="np", **options)) for x in texts]
    path, full = exported(name, batches[0]), list(map(filled, batches))
    module = nncomp.compile(path).load()
    plain = nncomp.compile(path, passes=default_pipeline().without("skip_padding")).load()
    peer = onnxruntime.InferenceSession(path)
    error, (ids, mask) = 0.0, batches[0].values()
    for row, length, result in zip(ids, mask.sum(1), np.asarray(module(ids, mask))):
        (alone,) = peer.run(
            None, dict(zip(batches[0], (row[None, :length], mask[:1, :1].repeat(length, 1))))
        )
        error = max(error, np.abs(result - alone[0]).max() / max(np.abs(alone).max(), 1))
    rate = rates(
        {
            "padded": (module.run, batches),
            "full": (module.run, full),
            "full, without the pass": (plain.run, full),
            "peer": (lambda batch: peer.run(None, batch), batches),
        }
    )
    share = 1 - sum(x["attention_mask"].sum() for x in batches) / sum(
        x["input_ids"].size for x in batches
    )
    best_full = max(rate["full"], rate["full, without the pass"])
    print(
        f"{name}: {share:.0%} padding, {rate['padded']:,.0f} tokens/s, error {error:.0e}; "
        f"{rate['padded'] / best_full:.2f} of a full batch, "
        f"{rate['padded'] / rate['peer']:.2f}x ONNX Runtime; "
        f"a full batch runs at {rate['full'] / rate['full, without the pass']:.3f} with the pass"
    )


if __name__ == "__main__":
    for given in sys.argv[1:] or NAMES:
        measure(NAMES.get(given, given))
