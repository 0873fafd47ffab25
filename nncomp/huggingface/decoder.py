"""The functions of a generative model: `decode`, and `encode` if it has an encoder."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from nncomp.huggingface.cache import (
    as_log,
    logged_cache,
    repeated,
    source_cache,
    with_cache_as_state,
)
from nncomp.huggingface.exporting import Bounded, Wishes, Wrapper, agree, exported
from nncomp.huggingface.narrowing import take_narrow_weights
from nncomp.ir import Graph, dims
from nncomp.runtime.errors import ModelError

_SHORTLIST, _RUN = 64, 32


def _shortlist(logits: Tensor) -> dict[str, Tensor]:
    """The best tokens lie in the runs of neighbours whose maxima are best, and those are few."""
    count, padded = min(_SHORTLIST, logits.shape[1]), logits
    if extra := -logits.shape[1] % _RUN:
        padded = torch.nn.functional.pad(logits, (0, extra), value=-torch.inf)
    peaks = padded.unflatten(1, (-1, _RUN)).amax(2)
    runs = peaks.topk(min(count, peaks.shape[1])).indices
    tokens = (runs[:, :, None] * _RUN + torch.arange(_RUN)).flatten(1)
    best, places = padded.gather(1, tokens).topk(count)
    normalizers = (logits - best[:, :1]).exp().sum(1).log() + best[:, 0]
    return {
        "best_tokens": tokens.gather(1, places),
        "best_logits": best,
        "normalizers": normalizers,
    }


class Decode(Wrapper):
    """Reads `tokens` after the sequences `parents`, and scores what follows those `wanted`."""

    def forward(
        self, tokens: Tensor, parents: Tensor, wanted: Tensor, slots: Tensor, log: Sequence[Tensor]
    ) -> dict[str, Any]:
        def call(cache: Any, real: Tensor) -> Any:
            named = {"attention_mask": real.long(), "cache": cache, "use_cache": True}
            if "position_ids" in inspect.signature(self.model.forward).parameters:
                past = real.sum(1, keepdim=True) - tokens.shape[1]
                named["position_ids"] = past + torch.arange(tokens.shape[1])
            return self.model(input_ids=tokens, **named)

        return self.results(call, tokens, parents, wanted, slots, log)

    def results(
        self,
        call: Callable[[Any, Tensor], Any],
        tokens: Tensor,
        parents: Tensor,
        wanted: Tensor,
        slots: Tensor,
        log: Sequence[Tensor],
    ) -> dict[str, Any]:
        places = log[0].shape[0] + torch.arange(tokens.numel(), dtype=torch.int32)
        table = torch.cat([slots[parents], places.view(tokens.shape)], 1)
        cache, head = logged_cache(log, table, slots.shape[1]), self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, given: (given[0][:, wanted],)):
            logits = call(cache, table >= 0).logits.float()
        states = {"next_slots": table, "next_log": [x for y in cache.layers for x in y.logs]}
        return {"logits": logits, **_shortlist(logits[:, -1]), **states}


class DecodeWithSources(Decode):
    """`tokens` is [sources, beams, length]."""

    def forward(  # type: ignore[override]
        self,
        tokens: Tensor,
        parents: Tensor,
        wanted: Tensor,
        slots: Tensor,
        log: Sequence[Tensor],
        source_slots: Tensor,
        source_log: Sequence[Tensor],
    ) -> dict[str, Any]:
        rows, mask = tokens.flatten(0, 1), repeated(source_slots >= 0, tokens.shape[1])
        unread = torch.zeros(()).expand(*mask.shape, self.model.config.hidden_size)

        def call(cache: Any, _: Tensor) -> Any:
            both = EncoderDecoderCache(
                cache, source_cache(source_log, source_slots, tokens.shape[1])
            )
            return self.model(
                encoder_outputs=BaseModelOutput(unread),
                attention_mask=mask.long(),
                decoder_input_ids=rows,
                cache=both,
                use_cache=True,
            )

        return self.results(call, rows, parents, wanted, slots, log)


class Encode(Wrapper):
    """Appends the keys and values of one source, which the decoder's first step makes."""

    def forward(self, source: Tensor, source_log: Sequence[Tensor]) -> dict[str, Any]:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        start = torch.zeros(1, 1, dtype=torch.long)
        self.model(source, decoder_input_ids=start, cache=cache, use_cache=True)
        new = _logs(self.model, cache.cross_attention_cache)
        logs = [torch.cat(pair) for pair in zip(source_log, new)]
        return {
            "length": torch.scalar_tensor(new[0].shape[0], dtype=torch.long),
            "next_source_log": logs,
        }


def _logs(model: Any, cache: Any) -> list[Tensor]:
    layers = getattr(cache, "layers", None) or [cache]
    for layer in layers:
        if not isinstance(layer, DynamicLayer) or layer.keys is None:
            raise ModelError(
                f"{type(model).__name__} keeps a {type(layer).__name__} where nncomp needs keys "
                "and values; choose a model that has attention in every layer"
            )
    return [as_log(x).contiguous() for layer in layers for x in (layer.keys, layer.values)]


def _second_step(module: Decode, tokens: Tensor, given: dict[str, Any], padding: int) -> Tensor:
    """The logits of the last of some tokens, after one call on all the others."""
    given = given | {"parents": torch.tensor([0]), "wanted": torch.tensor([-1])}
    given["slots"] = torch.full((1, padding), -1, dtype=torch.int32)
    for part in tokens[..., :-1], tokens[..., -1:]:
        try:
            results = module(part, **given)
        except Exception as error:
            name = type(module.model).__name__
            raise ModelError(f"{name} cannot run on nncomp's cache: {error!r:.300}") from error
        given |= {"slots": results["next_slots"], "log": results["next_log"]}
    return results["logits"][0, 0]


def decoder_functions(
    model: Any, source: Tensor | None, limit: int | None, wishes: Wishes
) -> tuple[dict[str, Graph], bool]:
    """Also gives whether sequences may be padded on the left. `source` is an encoder's example.

    It uses the model up.
    """
    tokens = torch.tensor([[3, 1, 4, 1, 5, 2]])
    with torch.no_grad():
        named = {} if source is None else {"decoder_input_ids": tokens}
        whole = model(tokens if source is None else source, **named, use_cache=True)
        own: Any = getattr(whole, "cache", None)
        module, given = Decode(model), dict[str, Any]()
        if source is not None:
            module, tokens = DecodeWithSources(model), tokens[None]
            given["source_log"] = logs = _logs(model, own.cross_attention_cache)
            given["source_slots"] = torch.arange(len(logs[0]), dtype=torch.int32)[None]
        kept = _logs(model, own if source is None else own.self_attention_cache)
        given["log"] = [torch.zeros(10, *x.shape[1:]) for x in kept]  # a window may have cut some
        expected = whole.logits[0, -1].float()
        if not agree(_second_step(module, tokens, given, 0), expected):
            raise ModelError(
                f"{type(model).__name__} gives other logits step by step than at once, so it "
                "keeps more than keys and values, or looks ahead; nncomp cannot generate with it"
            )
        takes_padding = source is not None or agree(
            _second_step(module, tokens, given, 3), expected
        )
    graphs: dict[str, Graph] = {}
    if source is not None:
        axes: dict[str, Any] = {"source_log": [{0: Dim("encoded", min=0)}] * len(logs)}
        if not source.is_floating_point():
            axes["source"] = {1: Dim("source_length", min=1, max=limit)}
        graphs["encode"] = exported(Encode(model), {"source": source, "source_log": logs}, axes)
    taken = (
        {} if wishes.narrows == "nothing" else take_narrow_weights(model, wishes.narrows == "all")
    )
    graphs = {"decode": exported(module, *_examples_and_axes(given, limit), taken), **graphs}
    graphs = {name: with_cache_as_state(x, wishes.cache_type) for name, x in graphs.items()}
    if wishes.for_gpu:
        graphs["step"] = _one_token(graphs["decode"])
    return graphs, takes_padding


def _examples_and_axes(given: dict[str, Any], limit: int | None) -> tuple[Any, Any]:
    has_sources = "source_log" in given
    rows, sources = Dim("rows", min=1), Dim("sources", min=1)
    leading = [sources, Dim("beams", min=1)] if has_sources else [rows]
    examples = {
        "tokens": torch.zeros([2, 3, 5] if has_sources else [6, 5], dtype=torch.long),
        "parents": torch.zeros(6, dtype=torch.long),
        "wanted": torch.arange(4),
        "slots": torch.zeros(7, 9, dtype=torch.int32),
        "log": given["log"],
    }
    axes = {
        "tokens": [*leading, Bounded("length", 1, limit)],
        "parents": [Dim.DYNAMIC if has_sources else rows],
        "wanted": [Dim("wanted", min=1)],
        "slots": [Dim("sequences", min=0), Bounded("past", 0, limit)],
        "log": [{0: Dim("stored", min=0)}] * len(given["log"]),
    }
    if has_sources:
        logs = given["source_log"]
        examples |= {"source_slots": torch.zeros(2, 8, dtype=torch.int32), "source_log": logs}
        axes["source_slots"] = [sources, Dim("source_length", min=1)]
        axes["source_log"] = [{0: Dim("encoded", min=1)}] * len(logs)
    return examples, axes


def _one_token(decode: Graph) -> Graph:
    """A GPU chooses its kernels by sizes, so a step of one sequence gets a function of its own."""
    given = (x for x in decode.inputs if x.label in ("tokens", "parents", "wanted"))
    sizes = dims.symbols(*(size for x in given for size in x.shape))
    return decode.substitute(dict.fromkeys(sizes, 1), {})
