"""Search a few documents by meaning, with all-MiniLM-L6-v2.

    pip install ".[hf]"
    python tutorials/sentence_embeddings.py

The first run downloads the model, 90 MB, from Hugging Face.
"""

import nncomp
from nncomp import tasks

model = tasks.load(nncomp.compile("hf://sentence-transformers/all-MiniLM-L6-v2"))
documents = [
    "The central bank raised interest rates by a quarter of a point.",
    "Knead the dough, let it rise overnight, and bake it in a hot oven.",
    "A compiler turns source code into machine instructions.",
]
similarities = model.embed(documents) @ model.embed("How do I make bread?")
print(similarities.round(2), best := documents[similarities.argmax()])
assert best.startswith("Knead")
