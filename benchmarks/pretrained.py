"""Compile published Hugging Face models, and compare their results with their own libraries'.

python benchmarks/pretrained.py [NAME ...]

It needs sentence-transformers, scikit-image and espeak-ng. The exit status tells of any difference.
"""

import subprocess
import sys
import tempfile
import time

import numpy as np
import skimage.data
import torch
import transformers
from PIL import Image

import nncomp
from nncomp import tasks
from nncomp.tasks.audio import samples_of

NAMES = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "facebook/bart-large-cnn",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
    "facebook/dinov2-small",
]
TEXTS = [
    "translate English to German: A compiler turns a program into machine code before it runs.",
    "The café was closed, so",
    "That takes a little time at first, and then saves much more of it later. " * 3,
]


def generates(model, name):
    is_causal = not transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    oracle = auto.from_pretrained(name, dtype=torch.float32)
    tokenizer, wrong = transformers.AutoTokenizer.from_pretrained(name), 0
    for beams in (1, 4):
        options = {"max_new_tokens": 16, "num_beams": beams, "do_sample": False}
        for text, result in zip(TEXTS, model.generate(TEXTS, **options)):
            given = tokenizer(text, return_tensors="pt")
            tokens = oracle.generate(**given, **options)[0].tolist()
            wrong += result.tokens != tokens[given.input_ids.shape[1] if is_causal else 1 :]
    return wrong


def transcribes(model, name):
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-s", "140", "-w", file.name, TEXTS[2]], check=True)
        short = samples_of(file.name, 16000)
    processor = transformers.AutoProcessor.from_pretrained(name)
    if isinstance(model, tasks.CtcTranscriber):
        given = processor(short, sampling_rate=16000, return_tensors="pt")
        letters = transformers.AutoModelForCTC.from_pretrained(name)(**given).logits.argmax(2)
        return int(model.transcribe(short).text != processor.decode(letters[0]))
    oracle = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    wrong = 0
    for audio, beams in (short, 1), (short, 5), (np.tile(short, 3), 1):
        whole = {} if audio is short else {"truncation": False, "padding": "longest"}
        features = processor(audio, sampling_rate=16000, return_tensors="pt", **whole)
        tokens = oracle.generate(**features, num_beams=beams, return_timestamps=bool(whole))
        wrong += model.transcribe(audio, num_beams=beams).tokens != tokens[0].tolist()
    return wrong


def encodes(model, name):
    """The largest difference of a vector's elements, or of a label's probability."""
    if model.takes_images:
        items = [Image.fromarray(x) for x in (skimage.data.chelsea(), skimage.data.astronaut())]
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        given, auto = processor(items, return_tensors="pt"), "AutoModelForImageClassification"
    elif model.task == "embed":
        import sentence_transformers

        items = [*TEXTS, TEXTS[2] * 20]
        expected = sentence_transformers.SentenceTransformer(name).encode(items)
        return np.abs(model.embed(items, truncate=True) - expected).max()
    else:
        tokenizer, items = (
            transformers.AutoTokenizer.from_pretrained(name),
            [(x, TEXTS[1]) for x in TEXTS],
        )
        given = tokenizer(items, padding=True, return_tensors="pt")
        auto = "AutoModelForSequenceClassification"
    if model.task == "embed":
        expected = transformers.AutoModel.from_pretrained(name)(**given)[0][:, 0].numpy()
        return np.abs(model.embed(items) - expected).max() / np.abs(expected).max()
    logits = getattr(transformers, auto).from_pretrained(name)(**given).logits
    chances = logits.softmax(1) if logits.shape[1] > 1 else logits.sigmoid()
    return np.abs([x.score for x in model.classify(items)] - chances.amax(1).numpy()).max()


def main(names):
    failed = False
    for name in names:
        start = time.perf_counter()
        model = tasks.load(nncomp.compile(f"hf://{name}"))
        seconds = time.perf_counter() - start
        with torch.no_grad():
            error = {"generate": generates, "transcribe": transcribes}.get(model.task, encodes)(
                model, name
            )
        found = f"{error} sequences differ" if isinstance(error, int) else f"error {error:.0e}"
        print(f"{name}: {model.task}, compiled in {seconds:.0f} s, {found}", flush=True)
        failed |= not error < 1e-4
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or NAMES))
