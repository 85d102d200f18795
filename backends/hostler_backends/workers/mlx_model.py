"""A model on mlx-lm, whose generation thread batches the requests and keeps the KV caches (see mlx_seams.py)."""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from mlx_lm import server
from mlx_lm.models.cache import make_prompt_cache

from .call_syntax import CallSyntax
from .chat import CHATML, Chat
from .constraint import Constraint, constraint_for, requiring_llguidance
from .forks import forks_of_chat, forks_of_text
from .markup import NORMAL, Markup, Reasoning, ReplyStart, markup_of
from .mlx_layers import needs_checkpoints
from .mlx_sampling import make_logits_processors, make_sampler
from .mlx_seams import GenerationThread, Submission, is_prefill_progress
from .mlx_slots import Turn
from .model import Body, ChoiceRequest, Generation, Step, Steps, check_token_ids, unsupported


class MlxModel:
    """Implements `LoadedModel`. It is made while the model still loads, so whatever needs the model waits for that."""

    def __init__(self, thread: GenerationThread, context: int, checkpoints: int) -> None:
        self.thread = thread
        self.context = context
        self.checkpoints = checkpoints

    @cached_property
    def tokenizer(self) -> Any:
        self.thread.loaded.wait()
        return self.thread.model_provider.tokenizer

    @property
    def concurrency(self) -> int:
        self.thread.loaded.wait()
        return self.thread.concurrency

    @cached_property
    def markup(self) -> Markup:
        return _markup_of(self.tokenizer)

    @cached_property
    def llguidance_tokenizer(self) -> Any:
        with requiring_llguidance():
            from llguidance import LLTokenizer

            tokenizer_json = self.tokenizer.backend_tokenizer.to_str()
            return LLTokenizer(tokenizer_json, eos_token=list(self.tokenizer.eos_token_ids))

    def save(self, slot: int, file: Path) -> int:
        return int(self.thread.run_on_thread(lambda: self.thread.slots.save(slot, file)))

    def restore(self, slot: int, file: Path) -> int:
        return int(self.thread.run_on_thread(lambda: self.thread.slots.restore(slot, file)))

    def erase(self, slot: int) -> None:
        self.thread.run_on_thread(lambda: self.thread.slots.erase(slot))

    @cached_property
    def takes_checkpoints(self) -> bool:
        provider = self.thread.model_provider
        # mlx-lm drafts only for a model that can be rewound.
        return provider.draft_model is None and needs_checkpoints(make_prompt_cache(provider.model))

    def render(self, body: Body) -> str:
        chat = Chat(body, self.markup)
        variables = {**self.thread.cli_args.chat_template_args, **chat.variables}
        prompt = _ChatTokenizer(self.tokenizer, chat).apply_chat_template(
            chat.messages, add_generation_prompt=True, tokenize=False, tools=chat.tools, **variables
        )
        return str(prompt)

    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=add_special))

    def detokenize(self, tokens: list[int]) -> bytes:
        check_token_ids(tokens, self.llguidance_tokenizer.vocab_size, "tokens")
        return bytes(self.llguidance_tokenizer.decode_bytes(tokens))

    def embeddings(self, texts: list[Any]) -> tuple[list[list[float]], int]:
        raise unsupported("mlx-lm makes no embeddings.")

    def generate(self, request: ChoiceRequest) -> Generation:
        self.thread.loaded.wait()
        body = request.body
        chat = Chat(body, self.markup) if request.is_chat else None
        if chat and not chat.is_text_only and self.thread.model_provider.processor is None:
            raise unsupported("mlx-lm takes only text for this model.")
        return _Choice(self, request, chat).start()


class _Choice:
    """One choice on its way through the generation thread.

    `_prepare` and `_is_cancelled` are called on that thread, and the rest on the request's own thread. Whatever needs
    no MLX array is done on the latter, because every running request waits while the former is busy.
    """

    def __init__(self, model: MlxModel, request: ChoiceRequest, chat: Chat | None) -> None:
        self._model = model
        self._request = request
        self._chat = chat
        self._generation = Generation(prompt_tokens=0, start=ReplyStart())  # `_prepare` fills it in
        self._constraint: Constraint | None = None
        self._chat_tokenizer: _ChatTokenizer | None = None
        self._tokenized: Any = None  # what the thread's `tokenize` returned
        self._closed = False

    def start(self) -> Generation:
        """Submits the request, and waits until the generation thread has accepted it or refused it."""
        submission = Submission(self._prepare, self._is_cancelled, self._request.top_logprobs or 0)
        if self._chat is None or self._chat.is_text_only:
            self._read_prompt(submission)
        self._model.thread.submit(submission, self._chat.messages if self._chat else [])
        first_response = submission.responses.get()
        if isinstance(first_response, Exception):
            raise first_response
        self._generation.steps = self._steps(submission)
        return self._generation

    def _is_cancelled(self) -> bool:
        """Whether no more tokens are wanted, because the reply has met a stop string or Hostler has hung up."""
        return self._closed or self._request.is_cancelled()

    def _prepare(self, submission: Submission) -> Any:
        """Builds the request's sampler and its logits processors, and returns its tokenized prompt."""
        model = self._model
        tokenizer = model.tokenizer
        if self._tokenized is None:
            self._read_prompt(submission)
        xtc_protected = [*model.tokenize("\n"), *tokenizer.eos_token_ids]
        submission.sampler = make_sampler(self._request, tokenizer.vocab_size, xtc_protected)
        submission.logits_processors = make_logits_processors(self._request, len(tokenizer), self._constraint)
        return self._tokenized

    def _read_prompt(self, submission: Submission) -> None:
        """Tokenizes the prompt, checks its length, and builds any constraint on the reply."""
        model = self._model
        request = self._request
        self._tokenized = self._tokenize_prompt(submission)
        prompt, *_, images = self._tokenized
        self._generation.prompt_tokens = len(prompt)
        submission.max_tokens = request.max_tokens(prompt, model.context)
        # mlx-lm puts images in only as it reads a prompt by itself.
        forks = self._forks(len(prompt)) if model.takes_checkpoints and images is None else []
        submission.turn = Turn(request.body.get("id_slot"), forks)
        self._constraint = constraint_for(model, request.body, self._generation.start)

    def _tokenize_prompt(self, submission: Submission) -> Any:
        """Has mlx-lm tokenize the prompt, and notes where a chat's prompt leaves the reply."""
        model = self._model
        chat = self._chat
        if chat is None:
            request = server.CompletionRequest("text", self._request.body["prompt"], [], None, None)
            return model.thread.tokenize(model.tokenizer, request, submission)
        submission.chat_template_kwargs = chat.variables
        self._chat_tokenizer = _ChatTokenizer(model.tokenizer, chat)
        request = server.CompletionRequest("chat", "", chat.messages, chat.tools, None)
        tokenized = model.thread.tokenize(self._chat_tokenizer, request, submission)
        self._generation.start = self._chat_tokenizer.reply_start
        return tokenized

    def _forks(self, prompt_tokens: int) -> list[int]:
        if self._chat_tokenizer is None:
            return forks_of_text(prompt_tokens)
        return self._chat_tokenizer.forks(prompt_tokens)[-self._model.checkpoints :]

    def _steps(self, submission: Submission) -> Steps:
        """Turns the generation thread's responses into steps."""
        try:
            detokenizer = self._new_detokenizer()
            while (response := submission.responses.get()) is not None:
                if isinstance(response, Exception):
                    raise response
                self._generation.cached_tokens = submission.turn.cached_tokens
                if is_prefill_progress(response):
                    yield None
                else:
                    yield self._step(response, detokenizer)
        finally:
            self._closed = True

    def _step(self, response: Any, detokenizer: Any) -> Step:
        if response.finish_reason != "stop":  # the end-of-text token has no text
            detokenizer.add_token(response.token)
        if response.finish_reason:
            detokenizer.finalize()
            if self._constraint:
                self._constraint.raise_if_failed()
        top_logprobs = [(top["id"], top["logprob"]) for top in response.top_tokens]
        return Step(response.token, detokenizer.last_segment, response.finish_reason, response.logprob, top_logprobs)

    def _new_detokenizer(self) -> Any:
        """A detokenizer that keeps the space at the start of a reply, which a continued text needs.

        A fresh one drops that space, so the text in mlx-lm's responses lacks it. This one is given a token first.
        """
        detokenizer = self._model.tokenizer.detokenizer
        detokenizer.add_token(self._model.tokenize("a")[-1])
        _ = detokenizer.last_segment  # reading it discards that token's text
        return detokenizer


class _ChatTokenizer:
    """Wraps the tokenizer for one chat, to change the prompt that mlx-lm gets from `apply_chat_template`.

    The prompt ends with the assistant message that is to be continued, and a model without a template gets ChatML.
    """

    has_chat_template = True

    def __init__(self, tokenizer: Any, chat: Chat) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        # These are set when the prompt is rendered.
        self.reply_start = ReplyStart()
        self._prompt = ""
        self._variables: Body = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def apply_chat_template(self, messages: Any, add_generation_prompt: bool, tokenize: bool, **variables: Any) -> Any:
        if not self._tokenizer.has_chat_template:
            variables["chat_template"] = CHATML
        text = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=add_generation_prompt, tokenize=False, **variables
        )
        # mlx-lm also renders the system messages alone, without a generation prompt, to find where they end.
        if add_generation_prompt:
            text, self.reply_start = self._chat.finish_prompt(text)
            self._prompt = text
            self._variables = variables
        return self._encode(text) if tokenize else text

    def forks(self, prompt_tokens: int) -> list[int]:
        """Returns the places in the rendered prompt that are worth a checkpoint."""
        render = partial(self.apply_chat_template, add_generation_prompt=False, tokenize=False, **self._variables)
        return forks_of_chat(self._chat.messages, self._prompt, prompt_tokens, render, self._encode)

    def _encode(self, text: str) -> Any:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _markup_of(tokenizer: Any) -> Markup:
    """How a model marks up its replies. What its template doesn't show is taken from mlx-lm's own findings."""
    markup = markup_of(str(tokenizer.chat_template))
    if tokenizer.has_thinking and not markup.reasoning:
        markup = replace(markup, reasoning=Reasoning(tokenizer.think_start, tokenizer.think_end))
    if tokenizer.has_tool_calling and not markup.calls:
        start = tokenizer.tool_call_start
        calls = CallSyntax(start=start, end=tokenizer.tool_call_end or "", parse=tokenizer.tool_parser)
        markup = replace(markup, calls=calls)

    transitions = dict(tokenizer.response_transitions)
    for marker in tokenizer.structural_markers or ():
        # Such a marker is only to be dropped from the answer, so it leads back to the same state.
        transitions[NORMAL] = [*transitions.get(NORMAL, ()), (marker, NORMAL)]
    if not transitions:
        return markup
    return Markup(markup.reasoning, markup.calls, transitions, tokenizer.response_initial_state or NORMAL)
