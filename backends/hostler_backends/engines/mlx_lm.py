"""mlx-lm, run by our own worker."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec

from ..models.info import Format, Task
from .adapter import Ability, Fields
from .engine import Engine, pip_install, worker_command

_LOADS_SOMETHING = ("adapters", "draft_model")


@dataclass(frozen=True, kw_only=True)
class MlxLm(Engine):
    name = "mlx-lm"
    format = Format.MLX
    tasks = frozenset({Task.CHAT})
    chat_abilities = frozenset({Ability.IMAGES, Ability.TOOLS})

    @classmethod
    def installed(cls, env: Mapping[str, str]) -> bool:
        return find_spec("mlx_lm") is not None and find_spec("mlx") is not None

    @classmethod
    def install_line(cls) -> str:
        return pip_install("mlx-lm>=0.32.2,<0.33", "mlx>=0.32.2" if sys.platform == "darwin" else "mlx[cpu]>=0.32.2")

    @property
    def slots(self) -> int:
        return 1 if self.kv_bits in (4, 8) else self.parallel  # it doesn't batch with a quantised cache

    def command(self, address: str) -> list[str]:
        words: list[object] = ["--socket", address, "--context", self.context, "--model", self.info.path]
        words += ["--decode-concurrency", self.slots, "--prompt-concurrency", self.slots, "--log-level", "WARNING"]
        if self.kv_bits in (4, 8):
            words += ["--kv-bits", self.kv_bits, "--quantized-kv-start", 0]
        return [*worker_command("mlx_worker"), *map(str, words), *self.args]

    def phrase(self, fields: Fields) -> Fields:
        fields = {name: value for name, value in super().phrase(fields).items() if name not in _LOADS_SOMETHING}
        return {**fields, "model": "default_model"}  # any other name would be loaded, or downloaded
