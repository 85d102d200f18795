"""Says what a request reused, and why it had to read any of its conversation again. It keeps no text of a prompt."""

from collections import OrderedDict
from enum import StrEnum

from msgspec import Struct

from hostler_backends.engines.cache_layout import CacheLayout, Rewind
from hostler_backends.protocol.request import Kind, Request
from hostler_backends.protocol.usage import cached_tokens, token_count

from ..offload import offload
from .fingerprint import PromptFingerprint, message_at, message_checksum
from .prompt_cache import SlotUse

_REMEMBERED_TURNS = 4096
_REMEMBERED_CONVERSATIONS = 256
_SEARCHED_MESSAGES = 256  # No chat gains so many between two of its turns.
# The start of the last reply is often read again, and so are the few tokens after the last checkpoint.
_TOLERATED_TOKENS = 32


class Miss(StrEnum):
    """Why a prompt was not in the cache."""

    FIRST_TURN = "first_turn"  # Hostler has seen no earlier turn of the conversation.
    TOOLS_CHANGED = "tools_changed"
    SYSTEM_CHANGED = "system_changed"
    MESSAGE_CHANGED = "message_changed"
    TEMPLATE = "template"  # The worker held the earlier turn, but the template wrote its history in another way.
    EVICTED = "evicted"
    ENGINE_TOO_OLD = "engine_too_old"


class CacheReport(Struct, frozen=True):
    """What one request got from the prompt cache."""

    source: str | None  # It is `memory` or `disk`, or None if nothing was reused.
    miss: Miss | None = None
    message: int | None = None  # The number of the first message that changed, from 1.
    reread_tokens: int = 0  # The tokens that were read, and not reused, within the length of the earlier turn.


class _Turn(Struct, frozen=True):
    fingerprint: PromptFingerprint
    prompt_tokens: int


class Conversations:
    """The latest turn of each recent chat, on whichever worker.

    A fingerprint can't find a chat whose start has changed. So a chat is found by any message that was once its last.
    """

    def __init__(self) -> None:
        self._ids: OrderedDict[tuple[str, int], int] = OrderedDict()  # By a model's name and a message's checksum.
        self._latest_turns: OrderedDict[int, _Turn] = OrderedDict()  # By a conversation's id.
        self._last_id = 0

    async def report(
        self, model: str, request: Request, prompt: PromptFingerprint, use: SlotUse, layout: CacheLayout
    ) -> CacheReport:
        """Explains a finished request, and remembers it as its conversation's latest turn."""
        prompt_tokens = token_count(use.usage, "prompt_tokens")
        cached = cached_tokens(use.usage)
        source = None if not cached else "disk" if use.restored else "memory"
        if request.kind is not Kind.CHAT:
            return CacheReport(source)

        found = self._find(model, request, prompt)
        earlier = self._latest_turns[found] if found else None
        if earlier is None and use.restored and prompt.continues(use.restored.fingerprint):
            earlier = _Turn(use.restored.fingerprint, use.restored.prompt_tokens)
        self._remember(model, request, found, _Turn(prompt, prompt_tokens))
        if earlier is None:
            return CacheReport(source, Miss.FIRST_TURN)
        reread_tokens = min(earlier.prompt_tokens, prompt_tokens) - cached
        if reread_tokens <= _TOLERATED_TOKENS:
            return CacheReport(source)
        miss, message = await offload(request.size, _cause, request, prompt, earlier.fingerprint, use, layout)
        return CacheReport(source, miss, message, reread_tokens)

    def _find(self, model: str, request: Request, prompt: PromptFingerprint) -> int | None:
        """Returns the id of the conversation that a chat goes on from."""
        best = None
        best_bytes = -1
        for message in reversed(request.messages[-_SEARCHED_MESSAGES:]):
            found = self._ids.get((model, message_checksum(message)))
            if found is None or found not in self._latest_turns:
                continue
            earlier = self._latest_turns[found].fingerprint
            if prompt.continues(earlier):
                return found
            # Until there is a reply, a common message is no sign of a common conversation.
            if prompt.has_reply and prompt.shared_bytes(earlier) > best_bytes:
                best = found
                best_bytes = prompt.shared_bytes(earlier)
        return best

    def _remember(self, model: str, request: Request, found: int | None, turn: _Turn) -> None:
        if found is None:
            self._last_id += 1
            found = self._last_id
        key = (model, message_checksum(request.messages[-1]))
        self._ids[key] = found
        self._ids.move_to_end(key)
        self._latest_turns[found] = turn
        self._latest_turns.move_to_end(found)
        if len(self._ids) > _REMEMBERED_TURNS:
            self._ids.popitem(last=False)
        if len(self._latest_turns) > _REMEMBERED_CONVERSATIONS:
            self._latest_turns.popitem(last=False)


def _cause(
    request: Request, prompt: PromptFingerprint, earlier: PromptFingerprint, use: SlotUse, layout: CacheLayout
) -> tuple[Miss, int | None]:
    """Returns why some of the earlier turn was read again, and the number of the message if one has changed."""
    shared = prompt.shared_bytes(earlier)
    if shared < earlier.size:
        if shared < max(prompt.tools_end, earlier.tools_end):
            return Miss.TOOLS_CHANGED, None
        index = message_at(request, shared)
        is_system = index < len(request.messages) and request.messages[index]["role"] in ("system", "developer")
        return Miss.SYSTEM_CHANGED if is_system else Miss.MESSAGE_CHANGED, index + 1
    was_held = use.held_bytes >= earlier.size
    lost_checkpoints = layout.rewind is not Rewind.NEVER and layout.rewind_after_restore is Rewind.NEVER
    if (use.restored and lost_checkpoints) or not (was_held or layout.can_save):
        return Miss.ENGINE_TOO_OLD, None
    return Miss.TEMPLATE if was_held else Miss.EVICTED, None
