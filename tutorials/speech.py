"""Make subtitles for a recording, with whisper-tiny.

    pip install ".[hf]"
    python tutorials/speech.py [RECORDING]

The first run downloads the model, 150 MB, from Hugging Face. With no recording, espeak-ng speaks.
"""

import subprocess
import sys

import nncomp
from nncomp import tasks

WORDS = "A compiler turns a program into machine code. That takes a little time at first."
speak = ["espeak-ng", "-s", "140", "--stdout", WORDS]
recording = sys.argv[1] if sys.argv[1:] else subprocess.check_output(speak)

model = tasks.load(nncomp.compile("hf://openai/whisper-tiny"))
transcript = model.transcribe(recording, timestamps=True)
print(transcript.subtitles("srt"))
assert sys.argv[1:] or "machine code" in transcript.text
