"""Race nncomp against ONNX Runtime on published models whose work lies inside an If.

    pip install --no-deps --target vad silero-vad
    python benchmarks/control_flow.py vad vad/silero_vad/data/silero_vad.onnx

    optimum-cli export onnx --model google-t5/t5-small --task text2text-generation-with-past t5
    python benchmarks/control_flow.py decoder t5

Optimum needs an older transformers, so give it an environment of its own. Each model is compiled
with no option set. The engines take turns at the whole job, from NumPy inputs to NumPy outputs;
"ratio" is ONNX Runtime's time over nncomp's, the median over the turns. "error" is the largest
difference of a probability or a logit. The exit status is 1 if the engines disagree.
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import nncomp

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

PROMPT = (
    "translate English to German: The compiler reads a model once, writes machine code for it, and "
    "saves that code in a file. A small program can later load the file and run it on any input."
)
IDLE_SECONDS = 0.1  # between turns, in which the last engine's threads stop spinning


def session(model, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def engines(model, args):
    """Each takes named inputs, and gives a list of outputs."""
    if args.artifact and not args.artifact.exists():
        nncomp.compile(model).save(args.artifact)
    if args.artifact:
        module = nncomp.load_module(args.artifact, threads=args.threads)
    else:
        module = nncomp.compile(model).load(threads=args.threads)
    peer = session(model, args.threads)
    runs = (
        lambda feeds: list(map(np.asarray, module.run(feeds).values())),
        lambda feeds: peer.run(None, feeds),
    )
    return runs, peer


def race(label, job, runs, args, unit, tolerance):
    ours, theirs = map(job, runs)
    error = np.abs(ours - theirs).max() if ours.shape == theirs.shape else np.inf
    times = [[], []]
    for _ in range(args.turns):
        for run, taken in zip(runs, times):
            time.sleep(IDLE_SECONDS)
            start = time.perf_counter()
            job(run)
            taken.append((time.perf_counter() - start) / len(ours) * 1e6)
    ratio = statistics.median(b / a for a, b in zip(*times))
    first, second = map(statistics.median, times)
    print(
        f"{label}: nncomp {first:,.1f} us, ONNX Runtime {second:,.1f} us a {unit}; "
        f"ratio {ratio:.2f}, error {error:.1e}"
    )
    return error <= tolerance


def voice(rate, seconds):
    """Bursts of a buzz with two formants, between stretches of faint noise."""
    time = np.arange(rate * seconds) / rate
    phase = 2 * np.pi * np.cumsum(130 + 25 * np.sin(5 * time)) / rate
    centres = 600 + 250 * np.sin(17 * time), 1500 + 500 * np.sin(11 * time)
    buzz = sum(
        np.sin(n * phase) * np.exp(-(((130 * n - centre) / 200) ** 2))
        for n in range(1, 25)
        for centre in centres
    )
    noise = np.random.default_rng(0).standard_normal(len(time))
    return (0.1 * buzz * (time % 3 < 2) * np.abs(np.sin(9 * time)) + 0.002 * noise).astype("f")


def vad(args):
    """As Silero's own wrapper does, each chunk follows the end of the one before."""
    runs, agree = engines(args.model, args)[0], True
    for rate, length, context in ((16000, 512, 64), (8000, 256, 32)):
        audio = np.pad(voice(rate, 32), (context, 0))[None]
        starts = range(0, audio.shape[1] - context, length)
        chunks = [audio[:, at : at + context + length].copy() for at in starts]

        def stream(run, chunks=chunks, rate=np.array(rate)):  # noqa: B008
            state, probabilities = np.zeros((2, 1, 128), np.float32), []
            for chunk in chunks:
                probability, state = run({"input": chunk, "state": state, "sr": rate})
                probabilities.append(probability)
            return np.concatenate(probabilities)

        agree &= race(f"{rate} Hz", stream, runs, args, "chunk", 1e-4)
    return agree


def decoder(args):
    """Greedy decoding, fed as Optimum feeds it. The encoder runs once, outside the timing."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(args.model / "tokenizer.json"))
    config = json.loads((args.model / "config.json").read_text())
    ids = np.array([tokenizer.encode(PROMPT).ids])
    mask = np.ones_like(ids)
    encoder = session(args.model / "encoder_model.onnx", 1)
    (encoded,) = encoder.run(None, {"input_ids": ids, "attention_mask": mask})
    runs, peer = engines(args.model / "decoder_model_merged.onnx", args)
    pasts = [x.name.replace("present", "past_key_values") for x in peer.get_outputs()[1:]]
    empty = np.zeros((1, config["num_heads"], 0, config["d_kv"]), np.float32)

    def generate(run):
        feeds = {"encoder_attention_mask": mask, "encoder_hidden_states": encoded}
        feeds |= dict.fromkeys(pasts, empty)
        token, steps = config["decoder_start_token_id"], []
        while token != config["eos_token_id"] and len(steps) < args.tokens:
            feeds |= {"input_ids": np.array([[token]]), "use_cache_branch": np.array([bool(steps)])}
            logits, *presents = run(feeds)
            feeds |= {x: y for x, y in zip(pasts, presents) if ".decoder." in x or not steps}
            steps.append(logits[0, -1])
            token = int(steps[-1].argmax())
        return np.stack(steps)

    print(tokenizer.decode(generate(runs[0]).argmax(1).tolist()))
    return race(args.model.name, generate, runs, args, "token", 1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=["vad", "decoder"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=64, help="the most that are generated")
    parser.add_argument("--artifact", type=Path, help="is loaded if it exists, and else saved")
    arguments = parser.parse_args()
    sys.exit(not {"vad": vad, "decoder": decoder}[arguments.job](arguments))
