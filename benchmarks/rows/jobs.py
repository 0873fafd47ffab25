"""Whole jobs on Hugging Face models, from text, images or sound, beside each one's usual engine."""

import functools
import json
import math
import subprocess
import sys

import numpy as np
import zoo

import nncomp
from rows import THREADS, Row, engines, on, onnxruntime_call, reference
from rows.interfaces import NNCOMP

CHAT, QUESTION = "HuggingFaceTB/SmolLM2-135M-Instruct", "What does a compiler do?"
SPEECH = "A compiler turns a program into machine code before it runs. "
GENERATE_WITH_GENAI = """
import sys, onnxruntime_genai as genai
config = genai.Config(sys.argv[1])
config.overlay(sys.argv[2])
tokenizer = genai.Tokenizer(model := genai.Model(config))
options = genai.GeneratorParams(model)
options.set_search_options(max_length=len(ids := tokenizer.encode(sys.argv[3])) + int(sys.argv[4]))
(generator := genai.Generator(model, options)).append_tokens(ids)
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)[len(ids) :]))
"""


def _task(name, folder, **options):
    from nncomp import tasks

    nncomp.compile(f"hf://{name}", **options).save(folder / "model.nnc")
    return tasks.load(folder / "model.nnc")


def _sentences(count):
    from padding import SENTENCES

    return [SENTENCES[at] for at in np.random.default_rng(5).permutation(len(SENTENCES))[:count]]


def _tokenizer(name):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
    tokenizer.no_padding()
    return tokenizer


def _ctranslate2(name, kind):
    import ctranslate2

    if not (path := zoo.ROOT / name.replace("/", "--") / "ctranslate2").exists():
        converter = sys.executable, "-m", "ctranslate2.converters.transformers"
        subprocess.run([*converter, "--model", name, "--output_dir", path], check=True)
    home = ctranslate2.models if kind == "Whisper" else ctranslate2
    return getattr(home, kind)(str(path), compute_type="float32", intra_threads=THREADS)


def _printed(*command):
    return subprocess.check_output(command, text=True)


def generate(folder):
    """Two quantisers choose other tokens, so only their numbers are compared."""
    import onnxruntime_genai as genai
    from built_models import built

    model = _task(CHAT, folder, quantize="int4")
    threads = {"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}
    config = genai.Config(source := str(built("int4-last-logits")))
    config.overlay(json.dumps(threads))
    peer = genai.Model(config)

    def ours(prompts):
        results = model.generate(prompts, max_new_tokens=64, temperature=0, ignore_eos=True)
        return [len(x.tokens) for x in results]

    def theirs(prompts):
        options, (rows, length) = genai.GeneratorParams(peer), prompts.shape
        options.set_search_options(max_length=length + 64, min_length=length + 64, batch_size=rows)
        (generator := genai.Generator(peer, options)).append_tokens(prompts.astype(np.int32))
        while not generator.is_done():
            generator.generate_next_token()
        return [len(generator.get_sequence(row)) - length for row in range(rows)]

    random = np.random.default_rng(0)  # a new prompt each time, so that no prefix is reused
    for rows, length in (1, 20), (1, 1500), (6, 20):
        fresh = functools.partial(random.integers, 100, 40000, (rows, length))
        own, other = (lambda run=run, fresh=fresh: run(fresh()) for run in (ours, theirs))
        given = f"SmolLM2-135M, {rows} x {length:,} tokens and 64 new"
        yield Row("Generate, int4", "Tasks", given, own, {"ONNX Runtime GenAI": other})
    for count in ("1", "100"):
        options = "--raw", "--temperature=0", f"--max-new-tokens={count}"
        own = functools.partial(
            _printed, NNCOMP, "generate", folder / "model.nnc", SPEECH, *options
        )
        script = sys.executable, "-c", GENERATE_WITH_GENAI, source, json.dumps(threads)
        peers = {"A script with GenAI": functools.partial(_printed, *script, SPEECH, count)}
        given = f"SmolLM2-135M, {count} new"
        yield Row("Generate, int4", "`nncomp generate`", given, own, peers, math.inf)


def translate(folder):
    name = "google-t5/t5-small"
    model, peer, tokenizer = _task(name, folder), _ctranslate2(name, "Translator"), _tokenizer(name)

    def ours(texts, beams):
        results = model.generate(texts, max_new_tokens=30, min_new_tokens=30, num_beams=beams)
        return [len(x.tokens) for x in results]

    def theirs(texts, beams):
        lengths = {"min_decoding_length": 30, "max_decoding_length": 30}
        sources = [x.tokens for x in tokenizer.encode_batch(texts)]
        results = peer.translate_batch(sources, beam_size=beams, **lengths)
        return [len(x.hypotheses[0]) for x in results]

    for count, beams in (1, 1), (6, 3):
        texts = [f"translate English to French: {x}" for x in _sentences(count)]
        own, other = (functools.partial(run, texts, beams) for run in (ours, theirs))
        given = f"t5-small, {count} x 30 tokens, {beams} wide"
        yield Row("Translate", "Tasks", given, own, {"CTranslate2": other})


def _in_sorted_batches(tokenizer, run, texts):
    """As sentence-transformers does it."""
    rows = sorted(enumerate(tokenizer.encode_batch(texts)), key=lambda x: len(x[1]))
    results = {}
    for start in range(0, len(rows), 32):
        places, batch = zip(*rows[start : start + 32])
        ids = np.array([x.ids + [0] * (len(batch[-1]) - len(x)) for x in batch])
        found = run({"input_ids": ids, "attention_mask": np.int64(ids > 0)})
        results.update(zip(places, found.copy()))  # OpenVINO reuses that memory
    return np.array([results[at] for at in range(len(rows))])


def embed(folder):
    def pooled(run, feeds):
        states = run(feeds | {"token_type_ids": 0 * feeds["input_ids"]})
        sums = (np.float32(feeds["attention_mask"][:, None]) @ states)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = _task(name, folder), _tokenizer(name)
    tokenizer.enable_truncation(256)  # as its files for sentence-transformers say
    peers = {
        peer: functools.partial(_in_sorted_batches, tokenizer, functools.partial(pooled, run))
        for peer, run in engines(reference("minilm")[0]).items()
    }
    for texts in [QUESTION], _sentences(200):
        ours = functools.partial(model.embed, texts)
        yield Row("Embed", "Tasks", f"MiniLM, texts: {len(texts)}", ours, on(texts, peers))


def classify(folder):
    import skimage.data
    import transformers
    from padding import exported
    from PIL import Image

    def best_chance(logits):
        return 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)

    def ours(items):
        return [x.score for x in model.classify(items)]

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = _task(name, folder), _tokenizer(name)
    runs = engines(exported(name, zoo.tokens(2, 16)))
    peers = {
        peer: lambda texts, run=run: best_chance(_in_sorted_batches(tokenizer, run, texts))
        for peer, run in runs.items()
    }
    for texts in [QUESTION], _sentences(48):
        own, given = functools.partial(ours, texts), f"DistilBERT, texts: {len(texts)}"
        yield Row("Classify", "Tasks", given, own, on(texts, peers))

    def theirs(images):
        pixels = processor(images, return_tensors="np")["pixel_values"]
        return best_chance(np.concatenate([run({"pixel_values": x[None]}) for x in pixels]))

    model, run = _task("microsoft/resnet-50", folder), onnxruntime_call(reference("resnet50")[0])
    processor = transformers.AutoImageProcessor.from_pretrained(
        "microsoft/resnet-50", backend="pil"
    )
    for count in (1, 10):
        images = [Image.fromarray(skimage.data.chelsea())] * count
        own, given = functools.partial(ours, images), f"ResNet-50, images: {count}"
        yield Row("Classify", "Tasks", given, own, on(images, {"ONNX Runtime": theirs}))


def transcribe(folder):
    import ctranslate2
    import transformers

    from nncomp.tasks.audio import samples_of

    name = "openai/whisper-tiny"
    model, peer, tokenizer = _task(name, folder), _ctranslate2(name, "Whisper"), _tokenizer(name)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

    def ours(audio):
        return model.transcribe(audio, language="en").text

    def theirs(audio):
        features = extractor(audio, sampling_rate=16000, return_tensors="np").input_features
        features = ctranslate2.StorageView.from_array(np.ascontiguousarray(features))
        return tokenizer.decode(peer.generate(features, [prompt], beam_size=1)[0].sequences_ids[0])

    for text in QUESTION, SPEECH + " ".join(_sentences(2))[:300]:
        subprocess.run(["espeak-ng", "-s", "150", "-w", folder / "speech.wav", text], check=True)
        audio = samples_of(folder / "speech.wav", 16000)[: 29 * 16000]
        own, given = functools.partial(ours, audio), f"whisper-tiny, {len(audio) / 16000:.0f} s"
        yield Row("Transcribe", "Tasks", given, own, on(audio, {"CTranslate2": theirs}))


GROUPS = generate, translate, embed, classify, transcribe
