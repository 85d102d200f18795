"""The dry run on mlx-vlm. It takes a model's folder, and prints a `Measurement` as JSON on its last line.

Like mlx_dry_run.py, it builds the model lazily, and reads no weights.
"""

import math
import os
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import msgspec
from mlx_vlm.embedding_loader import EMBEDDING_MODEL_REMAPPING
from mlx_vlm.generate.ar import _chunked_prefill_enabled
from mlx_vlm.models.cache import make_prompt_cache
from mlx_vlm.reranker import reranker_kind
from mlx_vlm.utils import get_model_and_args, load_config
from msgspec.structs import replace
from PIL import Image

from ..models.info import ModelError, Task, as_section
from ..models.measurement import NO_ANSWER, Measurement
from ..models.mlx import describe_mlx_config
from ..models.mlx_shape import first_number
from .images import MOST_PIXELS
from .mlx_dry_run import measure_decoder, refusal_for, weights_bytes
from .vlm_encoders import EmbeddingModel, RerankModel
from .vlm_model import inputs_for, load_vision_model, render_chat, template_of
from .vlm_whisper import WhisperModel

_USUAL_PATCH_SIZE = 16
_USUAL_ENCODER_WIDTH = 1152
_USUAL_ENCODER_HEADS = 16
_ACTIVATIONS_PER_WIDTH = 20  # As `activation_values` counts them, with a feed-forward size of four widths.


def measure(folder: Path) -> Measurement:
    try:
        task = describe_mlx_config(folder).task
    except ModelError:
        # Only the config's `task` makes it a model to serve, and a dry run isn't told that.
        return NO_ANSWER
    try:
        if not any(folder.glob("*.safetensors")):
            _check_architecture(load_config(folder), task)
            return NO_ANSWER
        if task is Task.TRANSCRIBE:
            return Measurement(weights_bytes=weights_bytes(WhisperModel(folder, lazy=True).model))
        if task is Task.CHAT:
            return _measure_vision_model(folder)
        kind = EmbeddingModel if task is Task.EMBED else RerankModel
        return Measurement(weights_bytes=weights_bytes(kind(folder, context=0, lazy=True).model))
    except Exception as error:
        # A worker takes these same steps, and would fail in the same way.
        return refusal_for(error)


def _check_architecture(config: dict[str, Any], task: Task) -> None:
    """Raises if mlx-vlm has no such model. That is all that it can say from a config alone."""
    model_type = config.get("model_type")
    if task is Task.RERANK:
        reranker_kind(config)
    elif task is Task.EMBED:
        get_model_and_args({**config, "model_type": EMBEDDING_MODEL_REMAPPING.get(model_type, model_type)})
    elif task is Task.CHAT:
        get_model_and_args(config)


def _measure_vision_model(folder: Path) -> Measurement:
    model, processor = load_vision_model(folder, lazy=True)

    def forward(tokens: Any, cache: list[Any]) -> Any:
        embedded = model.get_input_embeddings(tokens, None).to_dict()
        arguments = {name: value for name, value in embedded.items() if value is not None}
        return model.language_model(tokens, cache=cache, **arguments).logits

    measurement = measure_decoder(model, make_prompt_cache(model.language_model), forward)
    vision_config = as_section(load_config(folder).get("vision_config"))
    if not vision_config:
        return measurement

    side = math.isqrt(MOST_PIXELS)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}]
    prompt = render_chat(processor, template_of(processor), messages)
    inputs = inputs_for(model, processor, prompt, [Image.new("RGB", (side, side))])
    values = _encoder_values(vision_config, inputs["pixel_values"])
    return replace(
        measurement,
        compute_bytes=values * (measurement.value_bits or 0) // 8,
        reads_prompt_whole=not _chunked_prefill_enabled(model, input_ids=inputs["input_ids"], prefill_kwargs=inputs),
    )


def _encoder_values(config: Any, pixels: Any) -> int:
    """Estimates how many values the image encoder holds at once for the largest image."""
    patch_pixels = (first_number(config, "patch_size") or _USUAL_PATCH_SIZE) ** 2
    width = first_number(config, "embed_dim", "hidden_size") or _USUAL_ENCODER_WIDTH
    heads = first_number(config, "num_attention_heads", "num_heads") or _USUAL_ENCODER_HEADS
    frames = first_number(config, "temporal_patch_size") or 1  # Qwen repeats an image, as if it were a video.
    pixels = mx.array(pixels)
    patches = pixels.size // (3 * frames * patch_pixels)
    values = patches * width * _ACTIVATIONS_PER_WIDTH
    if mx.default_device() == mx.cpu:
        # A CPU holds all the attention scores. Where an image is cut into tiles, a patch attends only to its own tile.
        attended = pixels.shape[-2] * pixels.shape[-1] // patch_pixels if pixels.ndim > 3 else patches
        values += 2 * heads * patches * attended
    return int(values)


if __name__ == "__main__":
    print(msgspec.json.encode(measure(Path(sys.argv[1]))).decode(), flush=True)
    # MLX can abort while the interpreter shuts down its model's thread.
    os._exit(0)
