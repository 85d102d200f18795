"""Miniatures that hear or speak on llama-server. Their weights are random, so they write letters and make noise."""

import io
import math
import wave

import gguf
import numpy as np

from support import miniatures
from support.miniatures import WIDTH
from support.vocabulary import Vocabulary

_FAMILY = "Qwen3-8B"
_INNER = 32  # The width of each projector's own layers.
_MELS = 80
_SPECTRUM = 2050


def tone(seconds=1):
    """A WAV file."""
    samples = np.sin(np.arange(16_000 * seconds) * 440 * math.tau / 16_000) * 8000
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(samples.astype("<i2").tobytes())
    return file.getvalue()


def listener(folder):
    """Writes a chat model beside an audio encoder of Qwen2-Audio's kind, and returns the model's path."""
    square = (_INNER, _INNER)
    shapes = {"a.position_embd.weight": (1500, _INNER), "a.blk.0.attn_k.weight": square}
    shapes |= {"a.conv1d.1.weight": (_INNER, _MELS, 3), "a.conv1d.2.weight": (*square, 3)}
    shapes |= {"a.conv1d.1.bias": (_INNER, 1), "a.conv1d.2.bias": (_INNER, 1)}
    layers = {f"a.blk.0.{name}": square for name in ("attn_q", "attn_v", "attn_out", "ffn_up", "ffn_down")}
    layers |= dict.fromkeys(("a.blk.0.ln1", "a.blk.0.ln2", "a.post_ln"), (_INNER,))
    layers["mm.a.fc"] = (WIDTH, _INNER)
    _write_projector(folder, "audio", "qwen2a", shapes | _with_biases(layers))
    return _write_model(folder, miniatures.VOCABULARY)


def speaker(folder):
    """Writes a model without a chat template beside a decoder of Soprano's kind, and returns the model's path."""
    block = "a.gen.wav.up.blk.0"
    layers = {"a.gen.wav.input": (_INNER, WIDTH), "a.gen.wav.output": (_SPECTRUM, _INNER)}
    layers |= {f"{block}.dwconv": (_INNER, 1, 3), f"{block}.pw1": (_INNER, _INNER), f"{block}.pw2": (_INNER, _INNER)}
    layers |= dict.fromkeys(("a.gen.wav.norm", "a.gen.wav.output_norm", f"{block}.norm"), (_INNER,))
    _write_projector(folder, "gen.audio", "soprano", _with_biases(layers) | {f"{block}.gamma": (_INNER,)})
    return _write_model(folder, Vocabulary(272, ("[TEXT]", "[START]", "[STOP]"), template=""))


def _write_model(folder, vocabulary):
    miniatures.write("voice", miniatures.shrunk(_FAMILY), vocabulary, miniatures.random_tensor, "gguf", folder)
    return str(folder / "voice-F32.gguf")


def _with_biases(layers):
    weights = {f"{name}.weight": shape for name, shape in layers.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in layers.items()}


def _write_projector(folder, modality, kind, shapes):
    folder.mkdir()
    writer = gguf.GGUFWriter(folder / "mmproj-voice-F32.gguf", "clip")
    writer.add_bool(f"clip.has_{modality.replace('.', '_')}_encoder", True)
    writer.add_string(f"clip.{modality}.projector_type", kind)
    sizes = {"embedding_length": _INNER, "feed_forward_length": _INNER, "block_count": 1, "attention.head_count": 1}
    for name, size in (sizes | {"projection_dim": WIDTH, "num_mel_bins": _MELS}).items():
        writer.add_uint32(f"clip.{modality}.{name}", size)
    writer.add_float32(f"clip.{modality}.attention.layer_norm_epsilon", 1e-6)
    for name, shape in shapes.items():
        # ggml convolves only with 16-bit kernels.
        kind = "f2" if len(shape) == 3 else "f4"
        writer.add_tensor(name, np.random.default_rng(0).normal(0, 0.1, shape).astype(kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
