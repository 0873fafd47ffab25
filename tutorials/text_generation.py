"""Chat with SmolLM2-135M-Instruct.

    pip install ".[hf]"
    python tutorials/text_generation.py

The first run downloads the model, 270 MB, from Hugging Face.
"""

import nncomp
from nncomp import tasks

model = tasks.load(nncomp.compile("hf://HuggingFaceTB/SmolLM2-135M-Instruct", quantize="int8"))
chat = [{"role": "user", "content": "What is the capital of France?"}]
print(answer := model.generate(chat, max_new_tokens=30).text)
assert "Paris" in answer

chat += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Describe it."}]
for piece in model.stream(chat, max_new_tokens=60, temperature=0.7, seed=0):
    print(piece.text, end="", flush=True)
print()
