"""A model's towers for images and sound, which llama.cpp reads from a file of their own."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
from torch import Tensor
from torch.nn.functional import softplus

from bitfold.checkpoint.standalone import Standalone
from bitfold.errors import BitfoldError, some
from bitfold.export.gguf.architectures import Keys
from bitfold.export.gguf.from_table import add_metadata, typed
from bitfold.export.gguf.read import GgufFile
from bitfold.export.gguf.template import Template
from bitfold.files import read_json
from bitfold.models.graph import distinct_tensors
from bitfold.models.load import cast_if_exact, source_dtype
from bitfold.tensorfile import AnyTensor, Computed

MOST_BLOCKS = 128
SUFFIXES = ".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"
IN_FLOAT32 = re.compile(r"patch_embd|position_embd|^(mm|a)\.input_projection|conv1d|conv_dw")


@dataclass(frozen=True)
class Projector:
    keys: Callable[[Any], Keys]
    # How the keys of its tensors begin, and what the gguf package, or the file, has for that.
    prefixes: dict[str, str]


def _gemma3_keys(config: Any) -> Keys:
    tower = config.vision_config
    pooled = tower.image_size // tower.patch_size // math.isqrt(config.mm_tokens_per_image)
    return {
        "projector_type": "gemma3",
        "use_gelu": True,
        "vision.image_size": tower.image_size,
        "vision.attention.layer_norm_epsilon": tower.layer_norm_eps,
        "vision.projector.scale_factor": None if pooled == 4 else pooled,
    }


def _gemma4_keys(config: Any) -> Keys:
    tower = config.vision_config
    pooled, audio = tower.pooling_kernel_size, config.audio_config
    hearing = audio and {
        "has_audio_encoder": True,
        "audio.projector_type": "gemma4a",
        "audio.projection_dim": config.text_config.hidden_size,
        "audio.embedding_length": audio.hidden_size,
        "audio.feed_forward_length": 4 * audio.hidden_size,
        "audio.block_count": audio.num_hidden_layers,
        "audio.attention.head_count": audio.num_attention_heads,
        "audio.attention.layer_norm_epsilon": audio.rms_norm_eps,
        "audio.num_mel_bins": 128,
    }
    return (hearing or {}) | {
        "vision.projector_type": "gemma4v",
        "use_gelu": True,
        "vision.image_size": 224,  # llama.cpp needs the key, though an image may have any size.
        "vision.attention.layer_norm_epsilon": tower.rms_norm_eps,
        "vision.projector.scale_factor": None if pooled == 3 else pooled,
    }


def _qwen35_keys(config: Any) -> Keys:
    tower = config.vision_config
    return {
        "projector_type": "qwen3vl_merger",
        "use_gelu": True,
        "vision.image_size": math.isqrt(tower.num_position_embeddings) * tower.patch_size,
        "vision.attention.layer_norm_epsilon": 1e-6,
        "vision.spatial_merge_size": tower.spatial_merge_size,
        "vision.is_deepstack_layers": [False] * tower.depth,
    }


_QWEN35 = Projector(
    _qwen35_keys,
    {
        "model.visual.merger.norm.": "v.post_ln.",
        "model.visual.merger.linear_fc1.": "mm.0.",
        "model.visual.merger.linear_fc2.": "mm.2.",
        "model.visual.": "visual.",
    },
)
# By the model_type of the whole model.
PROJECTORS = {
    "gemma3": Projector(
        _gemma3_keys,
        {
            "model.vision_tower.head.": "",  # The text model does not read SigLIP's pooled output.
            "model.vision_tower.": "vision_tower.vision_model.",
            "model.multi_modal_projector.mm_input_projection_": "mm.input_projection.",
            "model.multi_modal_projector.": "multi_modal_projector.",
        },
    ),
    "gemma4": Projector(
        _gemma4_keys,
        {
            "model.vision_tower.encoder.": "vision_model.model.",
            "model.vision_tower.patch_embedder.position_embedding_table": "v.position_embd.weight",
            "model.vision_tower.": "model.vision_tower.",
            "model.embed_vision.": "model.embed_vision.",
            "model.audio_tower.": "conformer.",
            "model.embed_audio.": "model.embed_audio.",
        },
    ),
    "qwen3_5": _QWEN35,
    "qwen3_5_moe": _QWEN35,
}


def _image_settings(folder: Path | None) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in "preprocessor_config.json", "processor_config.json":
        if folder and (folder / name).is_file():
            stated = read_json(folder / name)
            settings |= stated.get("image_processor", stated)
    return settings


def projector_of(final: Standalone) -> Template | None:
    """Return the template, if the table has the model and its source says how to scale images."""
    config, images = final.model.config, _image_settings(final.source)
    projector, tower = PROJECTORS.get(config.model_type), getattr(config, "vision_config", None)
    if not (projector and tower and {"image_mean", "image_std"} <= images.keys()):
        return None
    keys = {
        "has_vision_encoder": True,
        "vision.projection_dim": config.get_text_config().hidden_size,
        "vision.patch_size": tower.patch_size,
        "vision.embedding_length": tower.hidden_size,
        "vision.feed_forward_length": tower.intermediate_size,
        "vision.block_count": tower.num_hidden_layers,
        "vision.attention.head_count": tower.num_attention_heads,
        **{f"vision.{key}": list(map(float, images[key])) for key in ("image_mean", "image_std")},
        **projector.keys(config),
    }
    given = dict(_tensors(final, projector))
    return add_metadata(Template("clip", typed(keys, "clip"), given=given), final)


def projector_sources(final: Standalone) -> tuple[str, ...]:
    """Return how the keys of the tensors begin that the projector's file accounts for."""
    return tuple(PROJECTORS[final.model.config.model_type].prefixes)


def _tensors(final: Standalone, projector: Projector) -> Iterator[tuple[str, AnyTensor]]:
    table, unknown = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, MOST_BLOCKS), []
    for key, tensor in distinct_tensors(final.model).unread().items():
        old = next((old for old in projector.prefixes if key.startswith(old)), None)
        if not old or not (new := projector.prefixes[old]):
            continue
        plain = (new + key.removeprefix(old)).replace(".linear.weight", ".weight")
        plain += ".weight" * plain.endswith("per_dim_scale")
        if not (
            name := plain if new.startswith(("v.", "mm.")) else table.get_name(plain, SUFFIXES)
        ):
            unknown.append(key)
            continue
        for part, change in _changes(name, tensor).items():
            is_wide = len(tensor.shape) < 2 or bool(IN_FLOAT32.search(name))

            def make(values: Tensor, change: Any = change, is_wide: bool = is_wide) -> Tensor:
                values = change(values.float()).contiguous()
                return values if is_wide else cast_if_exact(values, source_dtype(final.ref))

            yield part, Computed.by_trial(make, tensor)
    if unknown:
        raise BitfoldError(f"GGUF has no name for {some(unknown)}")


def _changes(name: str, tensor: AnyTensor) -> dict[str, Callable[[Tensor], Tensor]]:
    """Return how each of the file's tensors is made from one of the model's."""
    if name == "mm.soft_emb_norm.weight":
        return {name: lambda weight: weight + 1}
    if name.endswith("per_dim_scale.weight"):
        return {name: softplus}
    if name.endswith("conv_dw.weight"):
        return {name: lambda weight: weight.squeeze(1)}
    if name == "v.patch_embd.weight" and len(tensor.shape) == 5:  # a kernel for each of two frames
        return {name: lambda w: w[:, :, 0], f"{name}.1": lambda w: w[:, :, 1]}
    if name == "v.patch_embd.weight" and len(tensor.shape) == 2:  # over a patch's RGB pixels
        side = math.isqrt(tensor.shape[1] // 3)
        return {name: lambda w: w.view(-1, side, side, 3).permute(0, 3, 1, 2)}
    return {name: lambda values: values.reshape(values.shape or 1)}


def check_projector(path: Path, final: Standalone) -> None:
    """Refuse a user's projector that cannot feed this model."""
    file, width = GgufFile(path), final.model.config.get_text_config().hidden_size
    if file.architecture != "clip":
        raise BitfoldError(f"it is no projector: its architecture is {file.architecture}")
    for key in "clip.vision.projection_dim", "clip.audio.projection_dim":
        if (stated := file.get(key)) and stated != width:
            raise BitfoldError(f"it is for a model {stated} wide, and this one is {width} wide")
