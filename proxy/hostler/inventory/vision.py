"""Gives an MLX model that sees a second variant, on mlx-vlm, because mlx-lm loads only its text part.

That *companion* takes the requests that have images, and so every later turn of their conversations. Text stays on
mlx-lm, which batches and saves its caches. Where the two workers don't fit in memory together, the companion takes text
too while it is the one that runs, so that they don't evict each other turn by turn. budget.py decides which it is.
"""

from collections.abc import Callable
from dataclasses import replace

from hostler_backends.engines import not_installed
from hostler_backends.engines.mlx_lm import MlxLm
from hostler_backends.engines.mlx_vlm import MlxVlm
from hostler_backends.engines.speculation import Drafter, flag_values
from hostler_backends.models.info import Task

from ..config import VariantSettings
from ..variants import AnyVariant, Unservable, Variant, environment

# With these of mlx-lm's flags, a companion would answer as another model.
_FLAGS_THAT_CHANGE_THE_MODEL = ("--adapter-path", "--chat-template", "--chat-template-args")


def with_companion(variant: AnyVariant, variant_for: Callable[[VariantSettings], AnyVariant]) -> list[AnyVariant]:
    """Returns the variant, and any companion. If it lacks one that it needs, the variant says why."""
    if not (isinstance(variant, Variant) and _is_blind(variant)):
        return [variant]
    if reason := _why_no_companion(variant.settings):
        return [replace(variant, why_blind=reason)]
    companion = variant_for(_settings_of_companion(variant.settings))
    if isinstance(companion, Unservable):
        return [replace(variant, why_blind=companion.problem)]
    return [replace(variant, why_blind=None), replace(companion, is_companion=True)]


def _is_blind(variant: Variant) -> bool:
    engine = variant.adapter
    return isinstance(engine, MlxLm) and engine.info.task is Task.CHAT and engine.info.vision and not engine.sees_images


def _why_no_companion(settings: VariantSettings) -> str | None:
    if not MlxVlm.installed(environment(settings)):
        return f"Images need the extra `media`: {not_installed(MlxVlm)}"
    if settings.engine == MlxLm.name:
        return "Remove `engine: mlx-lm`, and mlx-vlm will take its images."
    for flag in _FLAGS_THAT_CHANGE_THE_MODEL:
        if flag_values(settings.args, flag):
            return f"mlx-vlm would take its images, but not with `{flag}` in its `args`."
    return None


def _settings_of_companion(settings: VariantSettings) -> VariantSettings:
    """Leaves out what was meant for mlx-lm's worker. A companion is loaded only when an image comes."""
    return replace(
        settings,
        engine=MlxVlm.name,
        args=(),
        memory=None,
        kv_bits=None,
        speculate=Drafter.OFF,
        replicas=1,
        preload=False,
        pinned=False,
    )
