"""Merging a peft adapter into its base. peft merges each matrix, when that matrix is read."""

import warnings
from collections.abc import Callable, Collection, Iterator
from copy import copy
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.errors import BitfoldError, first_line, some
from bitfold.models.graph import Model, is_tied, name_of

ADAPTER = "default"  # peft's name for a model's only adapter
# Other starts, such as PiSSA's and LoftQ's, also change the base, and do not store that change.
STARTS_THAT_KEEP_THE_BASE = True, False, "gaussian", "eva", "orthogonal"

Merge = Callable[[Tensor], Tensor]  # from a weight of the base to the merged one
Delta = Callable[[], Tensor]  # what is added to a parameter that holds all experts
# Gives the weight that the adapter was trained on, from a layer and its weight in the source.
Base = Callable[[nn.Module, Tensor], Tensor]


class Adapter:
    def __init__(self, folder: Path, base: Base | None = None) -> None:
        from peft import PeftConfig
        from peft.utils import load_peft_weights

        self._folder, self._base = folder, base
        try:
            self._config = PeftConfig.from_pretrained(folder)
            self._shapes = {k: t.shape for k, t in load_peft_weights(str(folder), "cpu").items()}
        except Exception as error:  # peft and the readers under it raise many kinds.
            raise self._refusal(f"cannot be read ({first_line(error)})") from None
        if self._config.is_prompt_learning:
            raise self._refusal("learns a prompt, so it has no weights to merge")
        start = getattr(self._config, "init_lora_weights", True)
        if start not in STARTS_THAT_KEEP_THE_BASE:
            raise self._refusal(
                f"started as {start}, which also changed its base. Save it as a plain LoRA, with "
                "peft's path_initial_model_for_weight_conversion"
            )

    def _refusal(self, problem: str) -> BitfoldError:
        return BitfoldError(f"model.name: the adapter in {self._folder} {problem}")

    def replaced_shape(self, parameter: str) -> torch.Size | None:
        """Return the shape of a parameter of which the adapter holds a whole copy, if it does."""
        ending = ".".join(["", *parameter.split(".")[-2:]])
        shapes = self._shapes.items()
        return next((s for k, s in shapes if k.replace(".base_layer.", ".").endswith(ending)), None)

    @torch.no_grad()
    def merge_into(
        self, model: Model, unread: Collection[str]
    ) -> tuple[dict[str, Merge], dict[str, Delta]]:
        """Merge in place, and return how to change the `unread` parameters, which are stand-ins."""
        was_tied, merges, deltas = is_tied(model), dict[str, Merge](), dict[str, Delta]()
        adapted = self._load(model)
        delta_of = lru_cache(2)(lambda wrapper: wrapper.get_delta_weight(ADAPTER))
        for name, outer in list(_tuners(model)):
            layer = outer.get_base_layer()
            for tuner in _nested(outer):
                if key := getattr(tuner, "parameter_name", None):
                    tuner.base_layer = _shallow_copy(layer)  # The experts will be split.
                    if f"{name}.{key}" in unread:
                        deltas[f"{name}.{key}"] = partial(delta_of, tuner)
                    else:
                        getattr(layer, key).add_(tuner.get_delta_weight(ADAPTER))
                    continue
                merged = partial(_merged, tuner, _shallow_copy(layer), self._base)
                if f"{name}.weight" in unread:
                    merges[f"{name}.weight"] = partial(_weight_of, merged)
                else:
                    layer.weight = merged(layer.weight).weight
                if getattr(layer, "bias", None) is not None:  # Its change needs no weight.
                    layer.bias = merged(layer.weight).bias
            model.set_submodule(name, layer)
        adapted.merge_and_unload()  # What is left are whole modules, and single tokens' rows.
        if was_tied:
            embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
            model.config.tie_word_embeddings = head.weight.equal(embeddings.weight)
            if model.config.tie_word_embeddings:
                head.weight = embeddings.weight
        model.requires_grad_(False).eval()
        return merges, deltas

    def _load(self, model: Model) -> Any:
        from peft import PeftModel

        self._resize(model)
        self._config.inference_mode = True
        try:
            with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
                warnings.simplefilter("ignore")
                adapted = PeftModel(model, self._config, ADAPTER)
                result = adapted.load_adapter(str(self._folder), ADAPTER, torch_device="cpu")
        except (RuntimeError, ValueError) as error:
            raise self._refusal(
                f"does not fit its base: {' '.join(str(error).split())[:300]}"
            ) from None
        if result.missing_keys:
            raise self._refusal(f"has no weights for {some(result.missing_keys)}")
        if result.unexpected_keys:
            raise self._refusal(f"holds {some(result.unexpected_keys)}, which its base lacks")
        return adapted

    def _resize(self, model: Model) -> None:
        """An adapter that was trained with added tokens holds the larger matrices whole."""
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        shapes = [self.replaced_shape(f"{name_of(model, layer)}.weight") for layer in layers]
        rows = next((shape[0] for shape in shapes if shape), None)
        if rows in (None, layers[0].num_embeddings):
            return
        if None in shapes and not is_tied(model):
            raise self._refusal(f"has {rows} tokens in only one of the embeddings and the head")
        model.resize_token_embeddings(rows, mean_resizing=False)


def _tuners(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield peft's outermost layers, but not its wrappers of whole modules."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    for name, child in module.named_children():
        if isinstance(child, BaseTunerLayer):
            yield prefix + name, child
        elif not isinstance(child, AuxiliaryTrainingWrapper):
            yield from _tuners(child, f"{prefix}{name}.")


def _nested(tuner: Any) -> Iterator[Any]:
    """A module of experts gets one wrapper around another, for each of its parameters."""
    while hasattr(tuner, "base_layer"):
        inner = tuner.base_layer
        yield tuner
        tuner = inner


def _shallow_copy(layer: nn.Module) -> nn.Module:
    twin = copy(layer)
    twin._parameters, twin._buffers = dict(layer._parameters), dict(layer._buffers)
    return twin


@torch.no_grad()
def _merged(tuner: Any, layer: Any, base: Base | None, weight: Tensor) -> Any:
    """Return a copy of `layer` with this weight, into which peft has merged."""
    twin: Any = _shallow_copy(layer)
    weight = base(layer, weight.float()) if base else weight
    twin.weight = nn.Parameter(weight.to(torch.float32, copy=True), requires_grad=False)
    if getattr(layer, "bias", None) is not None:
        twin.bias = nn.Parameter(layer.bias.clone(), requires_grad=False)
    tuner.base_layer = twin
    try:
        tuner.merge(adapter_names=[ADAPTER])
    finally:
        tuner.base_layer = layer
        tuner.merged_adapters.clear()
    return twin


def _weight_of(merged: Callable[[Tensor], Any], weight: Tensor) -> Tensor:
    result: Tensor = merged(weight).weight.detach()
    return result
