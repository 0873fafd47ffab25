"""Exports speech recognisers, with the arithmetic that prepares their audio."""

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.export import Dim
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from nncomp.huggingface import vocabulary
from nncomp.huggingface.decoder import decoder_functions
from nncomp.huggingface.exporting import Exported, Wishes, Wrapper, exported
from nncomp.huggingface.source import Source
from nncomp.runtime.errors import ModelError


class _LogMel(torch.nn.Module):
    """One window of samples, with its margins, to [bands, frames]."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        # A band has few bins. As a matrix product it would be quantised, and lose the quiet ones.
        filters = torch.tensor(extractor.mel_filters.T, dtype=torch.float32)
        self.weights, self.bins = filters.topk(int(filters.count_nonzero(1).max()))
        self.window, self.hop = torch.hann_window(extractor.n_fft), extractor.hop_length
        self.training = False

    def forward(self, samples: Tensor) -> dict[str, Tensor]:
        frames = samples.unfold(0, len(self.window), self.hop) * self.window
        power = torch.view_as_real(torch.fft.rfft(frames)).square().sum(2)
        bands = (power.T[self.bins] * self.weights[:, :, None]).sum(1)
        return {"log_mel": bands.clamp(min=1e-10).log10()}


class _Letters(Wrapper):
    def __init__(self, model: Any, normalizes: bool) -> None:
        super().__init__(model)
        self._normalizes = normalizes

    def forward(self, samples: Tensor) -> dict[str, Tensor]:
        if self._normalizes:
            samples = torch.nn.functional.layer_norm(samples, samples.shape[1:], eps=1e-7)
        return {"letters": self.model(samples).logits.argmax(2)}


def _extractor(source: Source, kind: Any) -> Any:
    if not isinstance(extractor := source.load(transformers.AutoFeatureExtractor), kind):
        raise ModelError(
            f"{source.name} prepares audio with a {type(extractor).__name__}, and nncomp has only "
            "Whisper's and wav2vec 2.0's; load the model, and compile it as a PyTorch module"
        )
    return extractor


def whisper(source: Source, wishes: Wishes) -> Exported:
    extractor = _extractor(source, transformers.WhisperFeatureExtractor)
    model = source.model(transformers.AutoModelForSpeechSeq2Seq)
    own, frames = model.generation_config.to_dict(), extractor.nb_max_frames
    if own.get("no_timestamps_token_id") is None:
        raise ModelError(
            f"{source.name}'s generation_config.json lacks no_timestamps_token_id; take that "
            "file from the model that it was tuned from"
        )
    languages = own.get("lang_to_id") or {} if own.get("is_multilingual", True) else {}
    settings = {
        "generation": vocabulary.generation_settings(model),
        "limit": model.config.max_target_positions,
        "decoder_start": [own["decoder_start_token_id"]],
        "languages": {name.strip("<|>"): token for name, token in languages.items()},
        "language_names": TO_LANGUAGE_CODE,
        "tasks": own["task_to_id"] if languages else {"transcribe": None},
        "no_timestamps": own["no_timestamps_token_id"],
        "latest_start": own.get("max_initial_timestamp_index") or frames,
        "rate": extractor.sampling_rate,
        "hop": extractor.hop_length,
        "frames": frames,
    }
    features = torch.zeros(1, extractor.feature_size, frames)
    functions, _ = decoder_functions(model, features, settings["limit"], wishes)
    samples = torch.zeros(extractor.hop_length * (frames - 1) + extractor.n_fft)
    functions["log_mel"] = exported(_LogMel(extractor), {"samples": samples})
    files = vocabulary.stored_tokenizer(vocabulary.tokenizer_of(source))
    return Exported(functions, settings, files)


def ctc(source: Source, _: Wishes) -> Exported:
    extractor = _extractor(source, transformers.Wav2Vec2FeatureExtractor)
    model = source.model(transformers.AutoModelForCTC, unused="masked_spec_embed")
    tokenizer, rate = source.load(transformers.AutoTokenizer), extractor.sampling_rate
    letters = tokenizer.convert_ids_to_tokens(list(range(model.config.vocab_size)))
    letters = [x.lower() if tokenizer.do_lower_case else x for x in letters]
    settings = {
        "alphabet": [" " if x == tokenizer.word_delimiter_token else x for x in letters],
        "blank": tokenizer.pad_token_id,
        "rate": rate,
        "hop": model.config.inputs_to_logits_ratio,
    }
    examples, axes = {"samples": torch.zeros(1, rate)}, {"samples": {1: Dim.DYNAMIC}}
    return Exported(
        {"main": exported(_Letters(model, extractor.do_normalize), examples, axes)}, settings
    )
