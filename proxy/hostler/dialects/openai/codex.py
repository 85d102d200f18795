"""A model as Codex's list has it. Codex takes the model's context, its tools and its system prompt from that entry."""

from collections.abc import Mapping, Sequence

from hostler_backends.protocol.request import Json

from ...variants import Variant
from ..capabilities import capabilities_of, context_of

_MAX_TOOL_OUTPUT = 10000  # In tokens. Codex cuts the middle out of a longer result.

# Codex refuses an entry that has no system prompt. Its tools describe themselves, so this can be short.
_INSTRUCTIONS = """\
You are a coding agent. You work in the user's project, through a terminal, until their request is fully done.

- Read the code before you change it. Search with `rg` or `grep`, and read a long file in parts.
- Obey each AGENTS.md for the files in its folder and below. The nearest one wins, and the user wins over all.
- Edit files with the `apply_patch` tool. Keep a change small, and in the style of the code around it.
- Check a change by running the project's tests or build, if it has them.
- Leave alone any changes that you did not make. Don't commit, and run nothing destructive, unless you are asked to.
- If the sandbox or the user refuses a command, don't work around that. Ask for approval, or say what is blocked.
- End with a short answer: what you changed, how you checked it, and what is left.
"""


def codex_models(models: Mapping[str, Sequence[Variant]]) -> list[Json]:
    """Describes those of the named models that can call tools, because Codex can use no others."""
    usable = [name for name, variants in models.items() if "tools" in capabilities_of(variants)]
    return [_entry(name, models[name], priority) for priority, name in enumerate(usable)]


def _entry(name: str, variants: Sequence[Variant], priority: int) -> Json:
    context = context_of(variants)
    sees_images = "vision" in capabilities_of(variants)
    tool_output = min(context // 8, _MAX_TOOL_OUTPUT) if context else _MAX_TOOL_OUTPUT
    return {
        "slug": name,
        "display_name": name,
        "description": "Served by Hostler",
        "priority": priority,
        "visibility": "list",
        "supported_in_api": True,
        "context_window": context,
        "input_modalities": ["text", "image"] if sees_images else ["text"],
        "base_instructions": _INSTRUCTIONS,
        "supported_reasoning_levels": [],
        "support_verbosity": False,
        "shell_type": "unified_exec",
        "apply_patch_tool_type": "freeform",
        "experimental_supported_tools": [],
        "truncation_policy": {"mode": "tokens", "limit": tool_output},
    }
