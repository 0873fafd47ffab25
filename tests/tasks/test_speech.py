"""A seeded Whisper with a window of two seconds, beside transformers."""

import io
import wave
from pathlib import Path

import numpy as np
import pytest
from pretrained import SIZES, VOCABULARY, byte_tokenizer, saved, torch, transformers

import nncomp
from nncomp import NncompError, tasks
from nncomp.tasks.audio import samples_of

START, ENGLISH, GERMAN, TRANSCRIBE, TRANSLATE, NO_TIMES = range(VOCABULARY, VOCABULARY + 6)


def sound(seconds, rate=16000):
    times = np.arange(int(seconds * rate)) / rate
    return (0.4 * np.sin(1500 * times + 300 * np.sin(5 * times))).astype(np.float32)


def wav(samples, rate, channels=1):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes((samples * 32768).astype("<i2").repeat(channels).tobytes())
    return file.getvalue()


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    sizes = SIZES | {"vocab_size": NO_TIMES + 102, "num_hidden_layers": 1, "decoder_layers": 1}
    sizes |= {"decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    sizes |= {"max_source_positions": 100, "max_target_positions": 24, "init_std": 0.3}
    sizes |= {"decoder_start_token_id": START, "begin_suppress_tokens": [1]}
    model = saved(folder, "AutoModelForSpeechSeq2Seq", "whisper", byte_tokenizer(), **sizes)
    model.generation_config = transformers.GenerationConfig(
        **{x: sizes[x] for x in sizes if "token" in x},
        suppress_tokens=list(range(START, NO_TIMES)),
        max_length=24,
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
        task_to_id={"transcribe": TRANSCRIBE, "translate": TRANSLATE},
        no_timestamps_token_id=NO_TIMES,
        max_initial_timestamp_index=20,
    )
    model.generation_config.save_pretrained(folder)
    (extractor := transformers.WhisperFeatureExtractor(chunk_length=2)).save_pretrained(folder)
    nncomp.compile(folder).save(path := folder / "speech.nnc")
    return model, extractor, str(path)


@pytest.mark.parametrize(("seconds", "beams"), [(1.3, 1), (1.3, 3), (4.5, 1)])
def test_it_hears_transformers_tokens(whisper, seconds, beams):
    (oracle, extractor, path), audio = whisper, sound(seconds)
    padding = {"padding": "longest", "truncation": False} if seconds > 2 else {}
    features = torch.tensor(extractor(audio, sampling_rate=16000, **padding).input_features)
    options = {"language": "de", "num_beams": beams}
    expected = oracle.generate(features, return_timestamps=True, **options)[0].tolist()
    result = tasks.load(path).transcribe(audio, timestamps=True, **options)
    assert result.tokens == expected
    assert all(0 <= x.start <= x.end <= seconds for x in result.segments)


def test_a_file_is_brought_to_one_channel_at_the_models_rate():
    samples = samples_of(wav(sound(1, 44100), 44100, channels=2), 16000)
    assert np.abs(samples - sound(1))[50:-50].max() < 2e-3


@pytest.mark.parametrize(
    ("audio", "cause"),
    [
        (b"RIFF and then nothing", "as audio"),
        ("absent.wav", "cannot read absent.wav"),
        (np.zeros((2, 9), np.float32), "one channel"),
        (np.float32([0, 20000]), "from -1 to 1"),
        (np.float32([0, np.nan]), "from -1 to 1"),
    ],
)
def test_bad_audio(audio, cause):
    with pytest.raises(NncompError, match=cause):
        samples_of(audio, 16000)


def test_subtitles():
    transcript = tasks.Transcript("", [tasks.Segment(59.9996, 3661.5, " a <b>\n\nc")], [])
    assert transcript.subtitles() == "1\n00:01:00,000 --> 01:01:01,500\na <b> c\n"
    assert transcript.subtitles("vtt") == "WEBVTT\n\n00:01:00.000 --> 01:01:01.500\na &lt;b&gt; c\n"


def test_the_command(whisper, command):
    Path("a.wav").write_bytes(wav(sound(3), 16000))
    expected = tasks.load(whisper[2]).transcribe("a.wav")
    assert expected.language in ("en", "de")
    status, printed = command("transcribe", whisper[2], "a.wav", "--format", "json")
    assert status == 0 and f'"tokens": {expected.tokens}' in printed
    assert "'klingon'" in command("transcribe", whisper[2], "a.wav", "--language", "klingon")[0]
