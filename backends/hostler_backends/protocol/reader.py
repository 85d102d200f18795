"""Reply readers: each turns the events of one reply into chunks that mean the same, whichever worker sent them."""

import time
import uuid

import msgspec

from .chunks import Chunk, Members, choices_of, read_chunk, read_counts, with_choices
from .fixes import DropEcho, Fix, IntroduceChoices, ReportCutCall, ShapeLogprobs, keep_first_call, rename_reasoning
from .request import GENERATING, Json, Kind, Request
from .server_fixes import StandardizeChoices
from .stops import StopFinder
from .usage import add_usages, token_count


class ReplyReader:
    """Reads one reply of a worker that keeps to OpenAI's shapes.

    It knows llama-server's `timings` and `prompt_progress` too, because our own workers send the first, and a command
    or an attached server is often a llama-server that doesn't say so.
    """

    def __init__(self, request: Request, worker_has_stop_strings: bool) -> None:
        self.prefill_share: float | None = None  # How much of the prompt has been read, if the worker says.
        self._fixes = _fixes_for(request, worker_has_stop_strings)
        self._stop_finder = StopFinder(request.stop or ()) if request.names_stop else None
        # Hostler asks for both of these for its own sake. A client gets them only if it asked too.
        self._passes_progress = "return_progress" in request.other
        self._passes_timings = "timings_per_token" in request.other

    @property
    def has_all(self) -> bool:
        """Whether the reply is whole although the worker is still writing."""
        return self._stop_finder is not None and self._stop_finder.has_all

    def read(self, members: Members) -> Chunk | None:
        """Returns an event as a chunk, or None if it holds nothing for the client."""
        if "prompt_progress" in members and not self._passes_progress:
            self.prefill_share = _share_of(members["prompt_progress"])
            return None
        chunk = self._read_chunk(members)
        if chunk.usage:
            chunk.usage = self._read_usage(chunk, chunk.usage)
        elif "timings" in members:
            chunk.running_counts = members["timings"] if self._passes_timings else members.pop("timings")
        if self._fixes or not chunk.text:
            chunk = self._fix(chunk)
        if self._stop_finder:
            return self._stop_finder.read(chunk)
        return chunk

    def _read_chunk(self, members: Members) -> Chunk:
        return read_chunk(members)

    def _read_usage(self, chunk: Chunk, usage: Json) -> Json:
        """Returns the usage of the whole reply so far."""
        if "prompt_tokens_details" not in usage:
            # Older builds of llama-server report cached tokens only in their timings.
            counts = read_counts(chunk.members.get("timings"))
            if counts.prefilled:
                usage["prompt_tokens_details"] = {"cached_tokens": counts.cached}
        return usage

    def _fix(self, chunk: Chunk) -> Chunk:
        if not chunk.choices:
            return chunk
        if not self._fixes and not any(choice.delta and choice.delta.reasoning for choice in chunk.choices):
            return chunk
        choices = choices_of(chunk)
        for fix in (rename_reasoning, *self._fixes):
            fix(choices)
        return with_choices(chunk, choices)


class AnyServerReader(ReplyReader):
    """Reads one reply of a command or an attached server, and mends what it leaves out or words in its own way."""

    def __init__(self, request: Request, worker_has_stop_strings: bool) -> None:
        super().__init__(request, worker_has_stop_strings)
        self._kind = request.kind
        self._standardize = StandardizeChoices(is_chat=request.kind is Kind.CHAT)
        self._envelope: Members = {}  # What all chunks of one reply have in common.

    def _read_chunk(self, members: Members) -> Chunk:
        chunk = read_chunk(members)
        if not chunk.choices:
            return chunk
        if not self._envelope:
            self._envelope = _envelope(members, self._kind)
        members.update(self._envelope)
        if chunk.text and self._standardize.opened:
            return chunk
        choices = choices_of(chunk)
        self._standardize(choices)
        return with_choices(chunk, choices)

    def _read_usage(self, chunk: Chunk, usage: Json) -> Json:
        usage = super()._read_usage(chunk, usage)
        names = ("prompt_tokens", "completion_tokens") if self._kind in GENERATING else ("prompt_tokens",)
        counts = {name: token_count(usage, name) for name in names}
        return usage | counts | {"total_tokens": token_count(usage, "total_tokens") or sum(counts.values())}


def _share_of(progress: msgspec.Raw) -> float | None:
    counts = msgspec.json.decode(progress)
    total = token_count(counts, "total")
    return token_count(counts, "processed") / total if total else None


def _envelope(first: Members, kind: Kind) -> Members:
    has_id = bytes(first.get("id", b"")).strip(b'"') and bytes(first["id"]).startswith(b'"')
    return {
        "id": first["id"] if has_id else f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion.chunk" if kind is Kind.CHAT else "text_completion",
        "created": first["created"] if bytes(first.get("created", b"")).isdigit() else int(time.time()),
    }


class LlamaServerReader(ReplyReader):
    """Reads one reply of llama-server, which reports usage once for each choice and may repeat what it resumes."""

    def __init__(self, request: Request, worker_has_stop_strings: bool) -> None:
        super().__init__(request, worker_has_stop_strings)
        if request.resumed:
            self._fixes.append(DropEcho(request.resumed))
        self._choices_per_prompt = request.n or 1
        self._usages: list[tuple[int, Json]] = []

    def _read_usage(self, chunk: Chunk, usage: Json) -> Json:
        choice_index = (chunk.choices[0].index or 0) if chunk.choices else 0
        prompt_number = choice_index // self._choices_per_prompt
        self._usages.append((prompt_number, super()._read_usage(chunk, usage)))
        return add_usages(self._usages)


def _fixes_for(request: Request, worker_has_stop_strings: bool) -> list[Fix]:
    """Lists the fixes that a request's reply may need. Most need none, and then no chunk is decoded wholly."""
    fixes: list[Fix] = []
    choices = request.n or 1
    if request.parallel_tool_calls is False:
        fixes.append(keep_first_call)
    if request.tools and request.stop and worker_has_stop_strings and choices == 1:
        fixes.append(ReportCutCall())
    if request.logprobs is not None and request.logprobs is not False:
        # A chat says `logprobs: true` beside a number, and a text completion gives the number itself.
        alternatives = request.top_logprobs if request.logprobs is True else request.logprobs
        fixes.append(ShapeLogprobs(alternatives or 0, in_columns=request.kind is Kind.COMPLETION))
    if request.kind is Kind.CHAT and choices > 1:
        fixes.append(IntroduceChoices(choices))
    return fixes
