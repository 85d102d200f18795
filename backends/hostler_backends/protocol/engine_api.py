"""The routes that llama-server has beyond OpenAI's. Our own workers answer them in the same way."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from .infill import FAMILIES, Markers
from .request import Json
from .template_probes import refused_shapes
from .template_rules import Shape

Ask = Callable[[str, Json | None], Awaitable[Any]]
"""Posts a body to one of a worker's paths, or gets the path if there is no body, and returns the answer."""

USUAL_CHARACTERS_PER_TOKEN = 5  # Few texts have more.
MOST_CHARACTERS_PER_TOKEN = 32  # A single token may be longer, but no text consists of such tokens.
_MOST_ADDED_TOKENS = 4
_LONGEST_WHOLE = 2**19
_PIECE_CHARACTERS = 2**14
_NOT_NOW = (408, 429, 502, 503, 504)  # A busy or loading server, or a gateway before it, answers with these.


class Refused(Exception):
    """What `ask` raises when the worker answers, but not with what was asked for."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class EngineApi:
    """One running engine's own routes. A method raises whatever `ask` does."""

    ask: Ask

    async def concurrency(self) -> int | None:
        """Returns how many requests the engine runs at once, or None if it doesn't say."""
        slots = (await self._object("/props", None)).get("total_slots")
        return slots if isinstance(slots, int) and slots > 0 else None

    async def count_tokens(self, body: Json, context: int) -> int | None:
        """Returns the tokens in a prompt, by the engine's template and tokenizer, or None if it can't tell.

        A tokenizer takes over 100 bytes of memory for each character, so a very long prompt is counted in pieces,
        which may add a token at each cut. Once it is well past the context, the rest is taken to be like the start.
        """
        rendered = await self._object("/apply-template", body) if "messages" in body else body
        prompt = rendered.get("prompt")
        if not isinstance(prompt, str):
            return None
        is_very_long = len(prompt) > min(context * USUAL_CHARACTERS_PER_TOKEN, _LONGEST_WHOLE)
        step = _PIECE_CHARACTERS if is_very_long else len(prompt) + 1
        count = 0
        for start in range(0, len(prompt) + 1, step):
            piece = {"content": prompt[start : start + step], "add_special": start == 0}
            tokens = (await self._object("/tokenize", piece)).get("tokens")
            if not isinstance(tokens, list):
                return None
            count += len(tokens)
            if count > 2 * context:
                return count * len(prompt) // min(start + step, len(prompt))
        return count

    async def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        tokens = (await self._object("/tokenize", {"content": text, "add_special": add_special})).get("tokens")
        return tokens if isinstance(tokens, list) else []

    async def shortened(self, text: str, limit: int) -> str:
        """Returns the longest start of a text that has at most so many tokens, with those that the model adds."""

        async def fits(characters: int) -> bool:
            return len(await self.tokenize(text[:characters], add_special=True)) <= limit

        # No token is shorter than a byte.
        if len(text) < limit and len(text.encode()) + _MOST_ADDED_TOKENS <= limit:
            return text
        too_many = min(len(text), limit * MOST_CHARACTERS_PER_TOKEN, _LONGEST_WHOLE)
        if await fits(too_many):
            return text[:too_many]
        fitting = 1
        while too_many - fitting > 1:
            middle = (fitting + too_many) // 2
            if await fits(middle):
                fitting = middle
            else:
                too_many = middle
        return text[:fitting]

    async def infill_markers(self) -> Markers | None:
        """Returns the model's tokens for filling in the middle, or None if it has none."""
        for family in FAMILIES:
            # Some tokenizers put a token for a space before the first.
            if len(await self.tokenize("".join(family.tokens))) <= len(family.tokens) + 1:
                return family
        return None

    async def refused_shapes(self, model: str) -> frozenset[Shape]:
        """Returns the shapes of history that the model's chat template is seen to refuse.

        It raises Refused only if the engine can't answer now, which says nothing about the template.
        """

        async def render(body: Json) -> str | None:
            try:
                prompt = (await self._object("/apply-template", {"model": model, **body})).get("prompt")
            except Refused as refusal:
                if refusal.status in _NOT_NOW:
                    raise
                return None
            return prompt if isinstance(prompt, str) else None

        return await refused_shapes(render)

    async def save_slot(self, slot: int, filename: str) -> bool:
        """Writes a slot's KV cache to a file beside the worker's socket. It returns False if the slot was empty."""
        answer = await self._object(f"/slots/{slot}?action=save", {"filename": filename})
        return bool(answer.get("n_saved"))

    async def restore_slot(self, slot: int, filename: str) -> None:
        """Reads a slot's KV cache from a file beside the worker's socket."""
        await self.ask(f"/slots/{slot}?action=restore", {"filename": filename})

    async def erase_slot(self, slot: int) -> None:
        """Empties a slot, to make room in the KV pool."""
        await self.ask(f"/slots/{slot}?action=erase", {})

    async def written_tokens(self) -> dict[int, int]:
        """Returns how many tokens each busy slot has written of its reply, by the slot's number."""
        written = {}
        for slot in await self.ask("/slots", None):
            if slot.get("is_processing"):
                # Newer builds put this in a list.
                state = slot["next_token"][0] if isinstance(slot["next_token"], list) else slot["next_token"]
                written[slot["id"]] = state["n_decoded"]
        return written

    async def _object(self, path: str, body: Json | None) -> Json:
        answer = await self.ask(path, body)
        return answer if isinstance(answer, dict) else {}
