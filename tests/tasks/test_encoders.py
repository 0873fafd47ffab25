"""Embedding, scoring and classifying, beside transformers."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from clusters import private_ray
from pretrained import SIZES, byte_tokenizer, saved, torch, transformers
from support import assert_close

import nncomp
from nncomp import NncompError, tasks

Image = pytest.importorskip("PIL.Image")
BERT = SIZES | {"intermediate_size": 48, "max_position_embeddings": 64, "num_hidden_layers": 1}
TEXTS = ["a", "some longer text, with é", "middling", "x" * 60]


def ids(*texts):
    return torch.tensor([byte_tokenizer()(*texts).input_ids])


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Its files ask for the first token beside the mean, a length of 1, and at most 40 tokens."""
    folder = tmp_path_factory.mktemp("bert")
    model = saved(folder, "AutoModel", "bert", byte_tokenizer(), **BERT)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [{"path": x, "type": f"sentence_transformers.models.{y}"} for x, y in kinds.items()]
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 40}')
    nncomp.compile(folder).save(path := folder / "embedder.nnc")
    states = (model(ids(text)[:, :40])[0][0] for text in TEXTS)
    vectors = torch.stack([torch.cat([x[0], x.mean(0)]) for x in states])
    return str(path), torch.nn.functional.normalize(vectors).numpy()


def test_embeddings(embedder):
    model, expected = tasks.load(embedder[0]), embedder[1]
    assert_close(model.embed(TEXTS * 30), np.tile(expected, (30, 1)))
    assert_close(model.embed(TEXTS[1]), expected[1])
    assert model.embed([]).shape == (0, 64)
    with pytest.raises(NncompError, match="text 3 has 60 tokens"):
        model.embed(TEXTS, truncate=False)


def test_the_embed_command(embedder, command):
    Path("in.txt").write_text("\r\n".join([*TEXTS, "", ""]), "utf-8-sig")
    assert command("embed", embedder[0], "in.txt", "-o", "out.npy")[0] == 0
    assert_close(np.load("out.npy"), embedder[1])
    line = json.loads(command("embed", embedder[0], "--text", "a")[1])
    assert_close(np.float32(line["embedding"]), embedder[1][0])
    assert "in.txt" in command("embed", embedder[0], "in.txt", "-o", "in.txt")[0]


def test_a_column_of_text(embedder, tmp_path):
    with private_ray():
        pytest.importorskip("ray")
        import pyarrow as pa
        import pyarrow.parquet as pq

        from nncomp.ray import Predictor

        table = pa.table({"id": range(4), "words": TEXTS})
        with pytest.raises(NncompError, match="name the column to read"):
            Predictor(embedder[0])(table)
        with pytest.raises(NncompError, match="missing values"):
            Predictor(embedder[0])(pa.table({"text": ["a", None]}))
        pq.write_table(table, source := tmp_path / "in.parquet")
        arguments = "batch", embedder[0], source, tmp_path / "out.parquet", "--column", "words"
        subprocess.run([sys.executable, "-m", "nncomp", *arguments], check=True)
    result = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert_close(np.float32(result.pop("embedding")), embedder[1])
    assert result == table.to_pydict()


def test_a_classifier_of_texts_and_pairs(command):
    options = BERT | {"id2label": {0: "no", 1: "yes"}}
    oracle = saved(
        "v1.5", "AutoModelForSequenceClassification", "bert", byte_tokenizer(), **options
    )
    assert command("compile", "v1.5")[0] == 0
    model = tasks.load("v1.5.nnc")
    chances = torch.cat([oracle(ids(x)).logits for x in TEXTS]).softmax(1)
    results = model.classify(TEXTS)
    assert_close(np.float32([x.scores["yes"] for x in results]), chances[:, 1])
    assert [x.label for x in results] == [["no", "yes"][x] for x in chances.argmax(1)]
    assert_close(model.score([("q", "bc")]), logits := oracle(ids("q", "bc")).logits)
    with pytest.raises(NncompError, match="split a long one"):  # its files ask for no cut
        model.classify("x" * 65)
    assert command("classify", "v1.5.nnc", "--text", "a")[1].startswith(f"{results[0].label}\t")
    assert command("score", "v1.5.nnc", "q", "--text", "bc")[1].endswith(
        f"{logits[0, 1]:.4f}\tbc\n"
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bart", {"decoder_layers": 1, "encoder_ffn_dim": 48, "init_std": 0.2}),
        ("convbert", {"embedding_size": 32}),  # its convolutions read padding
    ],
)
def test_a_text_gets_the_same_label_alone_and_among_others(kind, options, tmp_path):
    auto = "AutoModelForSequenceClassification"
    sizes = BERT | {"max_position_embeddings": 70} | options
    oracle = saved(tmp_path, auto, kind, byte_tokenizer(), **sizes)
    model, texts = tasks.load(nncomp.compile(tmp_path)), [f"{x}</s>" for x in ("", "b", *TEXTS)]
    expected = torch.cat([oracle(ids(x)).logits for x in texts]).softmax(1).amax(1)
    assert_close(np.float32([x.score for x in model.classify(texts)]), expected)
    assert_close(np.float32(model.classify(texts[0]).score), expected[0])


def test_a_classifier_of_images(tmp_path):
    sizes = BERT | {"image_size": 16, "patch_size": 8, "num_labels": 5}
    oracle = saved(tmp_path, "AutoModelForImageClassification", "vit", **sizes)
    config = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    model = tasks.load(nncomp.compile(tmp_path))
    image = Image.fromarray(pixels := np.random.default_rng(0).integers(0, 256, (20, 31, 3), "u1"))
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    expected = oracle(**processor(image, return_tensors="pt")).logits.softmax(1)[0]
    image.save(path := tmp_path / "a.png")
    (exif := Image.Exif())[0x112] = 3  # upside down
    image.rotate(180).save(turned := io.BytesIO(), "png", exif=exif)
    for result in model.classify([image, pixels, path, turned.getvalue()]):
        assert_close(np.float32([result.scores[x] for x in model.labels]), expected)
    with pytest.raises(NncompError, match="cannot read an image"):
        model.classify(path.read_bytes()[:200])
