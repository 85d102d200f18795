"""The routes that llama-server has beyond OpenAI's. Our own workers answer them in the same way."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from .request import Json

Ask = Callable[[str, Json | None], Awaitable[Json]]
"""Posts a body to one of a worker's paths, or gets the path if there is no body, and returns the answer."""


@dataclass(frozen=True)
class EngineApi:
    """One running engine's own routes. A method raises whatever `ask` does."""

    ask: Ask

    async def concurrency(self) -> int | None:
        """Returns how many requests the engine runs at once, or None if it doesn't say."""
        slots = (await self.ask("/props", None)).get("total_slots")
        return slots if isinstance(slots, int) and slots > 0 else None

    async def count_tokens(self, body: Json) -> int | None:
        """Returns the tokens in a chat's prompt, by the engine's template and tokenizer, or None if it doesn't say."""
        prompt = (await self.ask("/apply-template", body)).get("prompt")
        if prompt is None:
            return None
        tokens = (await self.ask("/tokenize", {"content": prompt, "add_special": True})).get("tokens")
        return len(tokens) if isinstance(tokens, list) else None

    async def save_slot(self, slot: int, filename: str) -> bool:
        """Writes a slot's KV cache to a file beside the worker's socket. It returns False if the slot was empty."""
        answer = await self.ask(f"/slots/{slot}?action=save", {"filename": filename})
        return bool(answer.get("n_saved"))

    async def restore_slot(self, slot: int, filename: str) -> None:
        """Reads a slot's KV cache from a file beside the worker's socket."""
        await self.ask(f"/slots/{slot}?action=restore", {"filename": filename})

    async def erase_slot(self, slot: int) -> None:
        """Empties a slot. Only llama-server has this route, and only it needs one, to make room in its KV pool."""
        await self.ask(f"/slots/{slot}?action=erase", {})
