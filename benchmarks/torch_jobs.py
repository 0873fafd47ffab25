"""Whole jobs of `transformers`, with nothing but torch.compile added, beside eager PyTorch.

python benchmarks/torch_jobs.py [NAME ...]
"""

import copy
import functools
import itertools
import sys
import time

import numpy as np
import torch
import transformers
import zoo
from torch._dynamo.utils import counters
from turns import times_in_turns

WORDS = "the film was not as good as the book but its music and two of the actors were wonderful"
GREEDY = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False}


def sentences(count, seed):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS.split(), random.integers(4, 40))) for _ in range(count)]


def generating(auto_class, name, prefix="", **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def job(model, seed):
        prompt = tokenizer(prefix + sentences(1, seed)[0], return_tensors="pt")
        return model.generate(**prompt, **GREEDY, **options).tolist()

    return zoo.pretrained(auto_class, name), job


def transcribing():
    def job(model, seed):
        features = torch.randn(1, 80, 3000, generator=torch.manual_seed(seed)) / 3
        return model.generate(features, language="en", **GREEDY).tolist()

    return zoo.pretrained("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"), job


def classifying():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def job(model, seed):
        answers = transformers.pipeline("text-classification", model, tokenizer=tokenizer)
        return [(x["label"], x["score"]) for x in answers(sentences(100, seed))]

    return zoo.pretrained("AutoModelForSequenceClassification", name), job


SMOL = "AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "AutoModelForSeq2SeqLM", "google-t5/t5-small", "translate English to German: "
JOBS = {
    "t5-small": functools.partial(generating, *T5),
    "whisper-tiny": transcribing,
    "smollm2": functools.partial(generating, *SMOL),
    "smollm2-static": functools.partial(generating, *SMOL, cache_implementation="static"),
    "pipeline": classifying,
}


def agree(actual, expected):
    pairs = zip(itertools.chain(*actual), itertools.chain(*expected), strict=True)
    return all(abs(a - b) < 1e-4 if isinstance(a, float) else a == b for a, b in pairs)


def compare(name):
    torch.compiler.reset()
    eager, job = JOBS[name]()
    fast = copy.deepcopy(eager)
    for part in (fast, fast.get_encoder()) if fast.config.is_encoder_decoder else [fast]:
        part.compile(backend="nncomp")
    start, graphs = time.perf_counter(), [counters["stats"]["unique_graphs"]]
    for seed in range(6):
        assert agree(job(fast, seed), job(eager, seed))
        graphs.append(counters["stats"]["unique_graphs"])
    seconds = time.perf_counter() - start
    models = {"eager": eager, "nncomp": fast}
    calls = {route: functools.partial(job, model, 6) for route, model in models.items()}
    times = times_in_turns(calls, turns=5, seconds=0)
    cells = " | ".join(f"{route} {np.median(x):.2f} s" for route, x in times.items())
    ratio = np.median(times["eager"] / times["nncomp"])
    warming = f"graphs for each of six inputs: {np.diff(graphs).tolist()}, in {seconds:.0f} s"
    print(f"{name:15} {cells} | {ratio:.2f}x eager; equal answers; {warming}", flush=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for job_name in sys.argv[1:] or JOBS:
        compare(job_name)
