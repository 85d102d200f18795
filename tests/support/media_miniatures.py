"""Miniatures for mlx-vlm: `real.media_miniature(name)` gives the path of one.

    "Qwen3.5", "gemma-4"   a miniature of miniatures.py's kind with an image encoder, whose reply depends on the pixels
    "Qwen3-Reranker"       a decoder that scores by the words "yes" and "no"
    "whisper"              weights that are set by hand, so that it hears `HEARD` in any recording

`python -m support.media_miniatures mlx FOLDER` writes all of them.
"""

import copy
import json
import shutil
import sys
from pathlib import Path

import numpy as np

from support import miniatures
from support.checkpoints import fetch
from support.miniatures import WIDTH, random_tensor, shrunk
from support.vocabulary import END, TEMPLATE, Vocabulary

HEARD = "Hello there."

_WORDS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>", "yes", "no")
_START, _IMAGE, _END, _VIDEO = _WORDS[:4]
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'MARK' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
)


def _vocabulary(image_mark):
    template = TEMPLATE.replace("{{ m.content or '' }}", _PARTS.replace("MARK", image_mark))
    return Vocabulary(miniatures.VOCABULARY.size, _WORDS, template)


def _write_json(path, value):
    path.write_text(json.dumps(value))


def _write_seeing(folder, family, vocabulary, extras):
    """Writes the tensors that mlx-vlm wants for a family with these additions to its config."""
    from mlx.utils import tree_flatten
    from mlx_vlm.utils import get_model_and_args, update_module_configs
    from safetensors.numpy import save_file

    config = family.config() | extras | {"torch_dtype": "float32", "eos_token_id": vocabulary.id(END)}
    module, _ = get_model_and_args(config)
    settings = copy.deepcopy(config)
    model_config = update_module_configs(module.ModelConfig.from_dict(settings), module, settings, ["text", "vision"])
    shapes = tree_flatten(module.Model(model_config).parameters())
    folder.mkdir(parents=True)
    tensors = {name: _tensor(name, tensor.shape).astype("f4") for name, tensor in shapes}
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    vocabulary.save(folder)
    _write_json(folder / "config.json", config)


def _tensor(name, shape):
    if "vision" in name and "norm" in name:
        return np.zeros(shape) if name.endswith("bias") else np.ones(shape)
    return random_tensor(name, shape)


def qwen(folder):
    vocabulary = _vocabulary(_START + _IMAGE + _END)
    patches = {"patch_size": 16, "temporal_patch_size": 2}
    vision = {"model_type": "qwen3_5", "depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1}
    vision |= {"out_hidden_size": WIDTH, "num_position_embeddings": 16, **patches}
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    ids = {name: vocabulary.id(word) for name, word in zip(names, _WORDS, strict=False)}
    _write_seeing(folder, shrunk("Qwen3.5-27B"), vocabulary, {"vision_config": vision, **ids})
    _write_json(folder / "preprocessor_config.json", {**patches, "min_pixels": 64**2, "max_pixels": 128**2})


def gemma(folder):
    vocabulary = _vocabulary(_IMAGE)
    vision = {"model_type": "gemma4_vision", "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
    vision |= {"num_attention_heads": 1, "num_key_value_heads": 1, "default_output_length": 70}
    tokens = {"boi_token": _START, "image_token": _IMAGE, "eoi_token": _END, "video_token": _VIDEO}
    ids = {f"{name}_id": vocabulary.id(word) for name, word in tokens.items()}
    family = shrunk("gemma-4-31B").changed(use_bidirectional_attention="vision")
    _write_seeing(folder, family, vocabulary, {"vision_config": vision, **ids})
    _write_json(folder / "processor_config.json", {"image_processor": {"max_soft_tokens": 70}})
    about = json.loads((folder / "tokenizer_config.json").read_text())
    _write_json(folder / "tokenizer_config.json", about | {"extra_special_tokens": tokens})


def reranker(folder):
    def fill(name, shape):
        # The usual head knows only letters, and would give "yes" and "no" the same score.
        return random_tensor("scores" if miniatures.is_head(name) else name, shape)

    miniatures.write(folder.name, shrunk("Qwen3-8B"), _vocabulary(""), fill, "mlx", folder.parent)
    folder.with_name(f"{folder.name}-fp32").rename(folder)


def whisper(folder):
    """Its layers do nothing. Each position's embedding is that of the token which is to come next."""
    from mlx.utils import tree_flatten
    from mlx_audio.stt.models.whisper.whisper import Model, ModelDimensions
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer

    small_files = fetch("openai/whisper-tiny", with_weights=False)
    shutil.copytree(small_files, folder, ignore=shutil.ignore_patterns("*.safetensors", "generation_config.json"))
    config = json.loads((folder / "config.json").read_text()) | {"d_model": 16}
    for part in ("encoder", "decoder"):
        config |= {f"{part}_layers": 1, f"{part}_attention_heads": 1}
    _write_json(folder / "config.json", config)

    shapes = tree_flatten(Model(ModelDimensions.from_dict(config)).parameters())
    tensors = {name: np.zeros(tensor.shape, "f2") for name, tensor in shapes}
    tensors["decoder.ln.weight"] += 1
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    at_start = tokenizer.token_to_id("<|notimestamps|>") + 1
    after_a_second = at_start + 50
    tokens = [*map(tokenizer.token_to_id, ("<|en|>", "<|transcribe|>")), at_start]
    tokens += [*tokenizer.encode(f" {HEARD}", add_special_tokens=False).ids, after_a_second]
    tokens.append(tokenizer.token_to_id("<|endoftext|>"))
    for position, token in enumerate(tokens):
        tensors["decoder.token_embedding.weight"][token, position] = 10
        tensors["decoder.positional_embedding"][position, position] = 100
    save_file(tensors, folder / "model.safetensors")


if __name__ == "__main__":
    for name, write in {"Qwen3.5": qwen, "gemma-4": gemma, "Qwen3-Reranker": reranker, "whisper": whisper}.items():
        write(Path(sys.argv[2], name))
