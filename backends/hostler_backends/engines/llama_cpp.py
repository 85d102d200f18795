"""The memory of llama.cpp, which both GGUF engines run on."""

import math
import platform
from collections.abc import Mapping
from dataclasses import dataclass

from ..machine import Gpu
from ..models.info import Format, Task
from ..models.memory import MIB, Footprint, activation_values
from ..protocol.abilities import Ability
from .engine import Engine
from .llama_cpp_report import DRY_RUN_CONTEXT

BATCH = 512  # The tokens that it computes at once.
POOL_STEP = 256  # It rounds a KV cache up to a multiple of this many tokens.

# On a CPU, llama.cpp copies tensors of these types into a layout of its own.
_REPACKED = {"Q4_0", "Q4_K", "Q2_K", "IQ4_NL", "MXFP4"}
_REPACKED_ON_ARM = _REPACKED | {"Q5_K", "Q6_K", "Q8_0"}

_BYTES_PER_VALUE = 4  # It computes in 32-bit floats.
_MASK_BYTES = 6  # For each pair of a token in the batch and a token in the pool.
_VOCABULARY_BYTES = 600  # For each token of the vocabulary.
_GPU_RUNTIME = 500 * MIB
_IMAGE_BUFFERS = 500 * MIB
_BY_PROJECTOR = {Ability.IMAGES, Ability.TRANSCRIBE, Ability.SPEAK}


@dataclass(frozen=True, kw_only=True)
class LlamaCppEngine(Engine):
    """An engine that is built on llama.cpp."""

    format = Format.GGUF

    @property
    def maps_weights(self) -> bool:
        """Whether the weights are mapped from their file. Mapping weights that get repacked would hold them twice."""
        if self.gpu is not None:
            return True
        repacked = _REPACKED_ON_ARM if platform.machine() in ("arm64", "aarch64") else _REPACKED
        return repacked.isdisjoint(self.info.tensors)

    @property
    def pool_tokens(self) -> int:
        """The size of the KV pool, which all of a worker's slots share."""
        return math.ceil(self.context / POOL_STEP) * POOL_STEP

    @property
    def reads_in_one_batch(self) -> bool:
        """Whether its inputs are to embed or to rerank. Each of those must fit in one batch."""
        return self.info.task in (Task.EMBED, Task.RERANK)

    def environment(self, inherited: Mapping[str, str], address: str) -> dict[str, str]:
        env = super().environment(inherited, address)
        if not self.wired:
            # On Metal it wires its own buffers and no more, through residency sets.
            env["GGML_METAL_NO_RESIDENCY"] = "1"
        return env

    def _footprint(self, runtime: int, caches: int) -> Footprint:
        """Adds llama.cpp's buffers and the weights to the bytes of an engine's runtime and KV caches."""
        info = self.info
        each = runtime + caches + self._compute_bytes + self.shape.vocabulary * _VOCABULARY_BYTES
        if info.projector and not self.abilities.isdisjoint(_BY_PROJECTOR):
            each += info.projector_bytes + _IMAGE_BUFFERS
        if self.gpu is Gpu.DISCRETE:
            # Each worker copies the weights to the card.
            return Footprint(each + _GPU_RUNTIME + self._loaded_bytes)
        if self.maps_weights:
            return Footprint(each, info.weights_bytes)
        return Footprint(each + self._loaded_bytes)

    @property
    def _loaded_bytes(self) -> int:
        """The weights that it copies when it doesn't map their file."""
        # The dry run drafts nothing, so a worker that does may need the prediction layers that it left out.
        unused_bytes = 0 if self.speculation.has_own_cache else self.measured.unused_bytes
        return self.info.weights_bytes - unused_bytes

    def _logits_bytes(self, tokens: int) -> int:
        """The memory for the logits of so many more tokens. They are computed in one buffer, and copied to another."""
        return 2 * tokens * self.shape.vocabulary * _BYTES_PER_VALUE

    @property
    def _compute_bytes(self) -> int:
        """The buffers for one batch: its activations, its logits and its attention mask."""
        shape = self.shape
        pool = self.pool_tokens
        if self.measured.compute_bytes and not self.reads_in_one_batch:
            # Only the mask grows with the pool.
            return self.measured.compute_bytes + _MASK_BYTES * BATCH * max(pool - DRY_RUN_CONTEXT, 0)
        batch = pool if self.reads_in_one_batch else min(BATCH, pool)
        values = activation_values(shape, batch) + batch * shape.vocabulary
        return _BYTES_PER_VALUE * values + _MASK_BYTES * batch * pool
