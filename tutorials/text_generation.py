"""Text from SmolLM2-135M-Instruct, with a key-value cache, from one artifact.

    pip install ".[tutorials]"
    python tutorials/text_generation.py

The first run downloads the model, 270 MB, from Hugging Face.
"""

import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nncomp
from nncomp.huggingface import export_with_cache

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32).eval()
tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)

# 1. The lengths of the input and of the cache are symbols, so one artifact does both jobs.
module = nncomp.compile(**export_with_cache(model), state={"past_*": "present_*"}).load()

# 2. A session keeps the cache, which starts empty and grows in place.
messages = [{"role": "user", "content": "What does a compiler do?"}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
session = module.session()
tokens, answer, start = prompt, [], time.perf_counter()
while len(answer) < 40 and tokenizer.eos_token_id not in answer:
    logits = session([tokens])
    answer += (tokens := [int(np.argmax(logits.numpy()))])
print(tokenizer.decode(answer), f"\n({len(answer) / (time.perf_counter() - start):.0f} tokens/s)")

# 3. They are the tokens that transformers picks.
expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=len(answer))
assert expected[0].tolist() == prompt + answer
