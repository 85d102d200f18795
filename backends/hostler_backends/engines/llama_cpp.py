"""The memory of llama.cpp, which both GGUF engines run on."""

import platform
from dataclasses import dataclass

from ..machine import Gpu
from ..models.info import Format, Task
from ..models.memory import MIB, Footprint, activation_values
from .engine import Engine

BATCH = 512  # tokens that it computes at once

# On a CPU it copies tensors of these types into a layout of its own.
_REPACKED = {"Q4_0", "Q4_K", "Q2_K", "IQ4_NL", "MXFP4"}
_REPACKED_ON_ARM = {"Q5_K", "Q6_K", "Q8_0"}
_GPU_RUNTIME = 500 * MIB
_IMAGE_BUFFERS = 500 * MIB


@dataclass(frozen=True, kw_only=True)
class LlamaCppEngine(Engine):
    format = Format.GGUF

    @property
    def maps_weights(self) -> bool:
        """Mapping weights that are then repacked would hold them twice."""
        repacked = _REPACKED | (_REPACKED_ON_ARM if platform.machine() in ("arm64", "aarch64") else set())
        return self.gpu is not None or not repacked & self.info.tensors.keys()

    @property
    def pool_tokens(self) -> int:
        return -(-self.context // 256) * 256

    def _footprint(self, runtime: int, caches: int) -> Footprint:
        info, shape, pool = self.info, self.info.shape, self.pool_tokens
        batch = min(BATCH, pool) if info.task is Task.CHAT else pool  # an input to embed is one batch
        compute = 4 * (activation_values(shape, batch) + batch * shape.vocabulary) + 6 * batch * pool  # and the mask
        each = runtime + shape.vocabulary * 600 + caches + compute
        each += info.projector_bytes + _IMAGE_BUFFERS if info.projector and self.sees_images else 0
        if self.gpu is Gpu.DISCRETE:  # each worker copies the weights to the card
            return Footprint(each + _GPU_RUNTIME + info.weights_bytes)
        return Footprint(each, info.weights_bytes) if self.maps_weights else Footprint(each + info.weights_bytes)
