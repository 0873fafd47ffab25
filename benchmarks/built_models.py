"""SmolLM2-135M as ONNX Runtime GenAI's model builder writes it, beside ONNX Runtime and GenAI.

python benchmarks/built_models.py
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import huggingface_hub
import numpy as np
import onnxruntime
import onnxruntime_genai as genai
import zoo

import nncomp

# By default the builder lets ONNX Runtime round each block of activations to 8 bits.
BUILDS = {"float32": ["fp32"], "int4": ["int4"], "int4-exact": ["int4", "accuracy_level=1"]}
BUILDS["int4-last-logits"] = ["int4", "prune_lm_head=true"]  # as for generation alone
STEPS, TURNS = 24, 5


def built(name):
    folder, (precision, *options) = zoo.ROOT / f"smollm2-built-{name}", BUILDS[name]
    if not (folder / "genai_config.json").exists():
        source = huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct")
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        command += ["-i", source, "-o", folder, "-c", folder / "cache", "-p", precision]
        command += ["--extra_options", "hf_token=false", *options]
        subprocess.run(command, check=True, capture_output=True)
    return folder


def with_own_cache(run, inputs):
    """An engine takes a prompt and later tokens, and yields the last logits after each call."""

    def engine(prompt, later):
        cache, total = [np.zeros((1, x.shape[1], 0, x.shape[3]), x.dtype) for x in inputs[2:]], 0
        for tokens in (prompt, *later[:, None]):
            total += len(tokens)
            arrays = tokens[None], np.ones((1, total), np.int64), *cache
            logits, *cache = run({x.name: array for x, array in zip(inputs, arrays)})
            yield np.asarray(logits)[0, -1]

    return engine


def with_session(module):
    def engine(prompt, later):
        session, total = module.session(), 0
        for tokens in (prompt, *later[:, None]):
            total += len(tokens)
            yield np.asarray(session(tokens[None], np.ones((1, total), np.int64)))[0, -1]

    return engine


def with_shared_cache(model):
    def engine(prompt, later):
        options = genai.GeneratorParams(model)
        options.set_search_options(max_length=len(prompt) + STEPS + 1)
        generator = genai.Generator(model, options)
        for tokens in (prompt, *later[:, None]):
            generator.append_tokens(tokens.astype(np.int32))
            yield generator.get_logits().ravel()

    return engine


def timed(engine, *tokens):
    """Seconds for the prompt and for a step, and the last logits."""
    time.sleep(0.2)  # the other engines' threads stop spinning
    start = time.perf_counter()
    times, logits = zip(*((time.perf_counter(), y) for y in engine(*tokens)))
    return (times[0] - start, np.median(np.diff(times))), logits[-1]


def race(name):
    folder = built(name)
    module = nncomp.compile(folder / "model.onnx", state={"past_key_values.*": "present.*"}).load()
    options, config = onnxruntime.SessionOptions(), genai.Config(str(folder))
    options.intra_op_num_threads = module.threads  # by itself, GenAI takes half of the cores
    threads = {"session_options": {"intra_op_num_threads": module.threads}}
    config.overlay(json.dumps({"model": {"decoder": threads}}))
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    engines = [
        with_session(module),
        with_own_cache(lambda inputs: session.run(None, inputs), [*module.inputs, *module.states]),
        with_shared_cache(model := genai.Model(config)),
    ]
    text = genai.Tokenizer(model).encode((Path(__file__).parents[1] / "LICENSE").read_text())
    for length in (64, 1024):
        tokens = np.int64(text[:length]), np.int64(text[length : length + STEPS])
        turns = [[timed(engine, *tokens) for engine in engines] for _ in range(TURNS)]
        seconds = np.array([[times for times, _ in turn] for turn in turns])
        (_, ours), (_, theirs), _ = turns[0]
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        for stage, times in zip(("prompt", "step"), np.moveaxis(seconds, 2, 0)):
            ratios = np.median(times[:, 1:] / times[:, :1], 0)
            print(
                f"{name}, {length} tokens, {stage}: {1e3 * np.median(times[:, 0]):.1f} ms; ratio "
                f"{ratios[0]:.2f} to ONNX Runtime and {ratios[1]:.2f} to GenAI; error {error:.0e}"
            )


if __name__ == "__main__":
    for name in sys.argv[1:] or BUILDS:
        race(name)
