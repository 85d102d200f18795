"""A model that sees, on mlx-vlm. It serves one request at a time, and mlx-vlm's prefix cache keeps the latest ones."""

import codecs
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
from llguidance import LLTokenizer
from mlx_vlm import apc, load, stream_generate
from mlx_vlm.apc import APCManager
from mlx_vlm.utils import prepare_inputs, should_add_special_tokens

from .chat import CHATML, Chat
from .constraint import Constraint, constraint_for
from .images import decode_image, take_image_urls
from .markup import ReplyStart, markup_of
from .mlx_sampling import make_logits_processors, make_sampler
from .model import Body, ChoiceRequest, Generation, RequestError, Step, Steps, check_token_ids, unsupported
from .vlm_thread import on_model_thread, stepped_on_model_thread

_BLOCK_TOKENS = 64  # The prefix cache keeps a prompt in blocks of this size, where the model can be rewound.
# Elsewhere it keeps checkpoints. One is taken this far before a prompt's end, because templates write the start of a
# reply in one way when they ask for it, and in another once it is history.
_CHECKPOINT_MARGIN = 8
_MOST_IMAGES = 64

_hash_of_inputs = apc.semantic_extra_hash


def _hash_without_mask(*, media: Body, **others: Any) -> Any:
    """mlx-vlm keys its cache by any mask that it is given. Ours is all ones, and would only tell the turns apart."""
    return _hash_of_inputs(media={**media, "masks": None}, **others)


@dataclass(frozen=True)
class VisionLimits:
    context: int
    step_size: int  # How many tokens of a prompt are read at once, where the model lets it be split.
    kept_bytes: int  # The size of the prefix cache.
    checkpoints: int


def load_vision_model(folder: Path, lazy: bool = False) -> tuple[Any, Any]:
    """Returns the model, and the processor that turns text and images into its inputs."""
    # Unless it is told otherwise, mlx-vlm lets a processor run the code in a model's folder.
    model, processor = load(str(folder), lazy=lazy, trust_remote_code=False)
    return model, processor


def inputs_for(model: Any, processor: Any, prompt: str, images: list[Any]) -> Body:
    """Returns the arrays for a prompt, in which each image's mark has become that image's tokens."""
    bos_text = _tokenizer_of(processor).bos_token
    template_wrote_bos = bool(bos_text) and prompt.startswith(bos_text)
    inputs = prepare_inputs(
        processor,
        images=images or None,
        prompts=prompt,
        image_token_index=getattr(model.config, "image_token_index", None),
        add_special_tokens=should_add_special_tokens(model.config.model_type, processor) and not template_wrote_bos,
    )
    inputs["mask"] = inputs.pop("attention_mask", None)
    return dict(inputs)


def template_of(processor: Any) -> str:
    return str(getattr(processor, "chat_template", None) or _tokenizer_of(processor).chat_template or CHATML)


def render_chat(processor: Any, template: str, messages: list[Body], /, **variables: Any) -> str:
    # The processor's own method is passed over, because it would also load what the messages name.
    render = _tokenizer_of(processor).apply_chat_template
    return str(render(messages, chat_template=template, add_generation_prompt=True, tokenize=False, **variables))


def _tokenizer_of(processor: Any) -> Any:
    """A model that takes only text has its tokenizer for a processor."""
    return getattr(processor, "tokenizer", processor)


class VisionModel:
    """Implements `LoadedModel`. It has no slots, and saves nothing."""

    concurrency = 1

    @on_model_thread
    def __init__(self, folder: Path, limits: VisionLimits, chat_template: str | None) -> None:
        self._model, self._processor = load_vision_model(folder)
        self._tokenizer = _tokenizer_of(self._processor)
        self._template = chat_template or template_of(self._processor)
        self._limits = limits
        self.markup = markup_of(self._template)
        settings = {
            "memory_max_gb": limits.kept_bytes / 2**30,
            "memory_reserve_gb": 0,  # Hostler's budget has made the room.
            "checkpoint_entries": limits.checkpoints,
            "checkpoint_guard_tokens": _CHECKPOINT_MARGIN,
        }
        apc.semantic_extra_hash = _hash_without_mask
        self._prefix_cache = APCManager(limits.context // _BLOCK_TOKENS + 1, _BLOCK_TOKENS, overrides=settings)

    @cached_property
    def llguidance_tokenizer(self) -> Any:
        end_tokens = list(self._tokenizer.stopping_criteria.eos_token_ids)
        return LLTokenizer(self._tokenizer.backend_tokenizer.to_str(), eos_token=end_tokens)

    def save(self, slot: int, file: Path) -> int:
        raise unsupported("mlx-vlm saves no caches.")

    def restore(self, slot: int, file: Path) -> int:
        raise unsupported("mlx-vlm saves no caches.")

    @on_model_thread
    def erase(self, slot: int) -> None:
        self._prefix_cache.clear()

    @on_model_thread
    def render(self, body: Body) -> str:
        prompt, _, _ = self._chat_prompt(body)
        return prompt

    @on_model_thread
    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special))

    @on_model_thread
    def detokenize(self, tokens: list[int]) -> bytes:
        check_token_ids(tokens, self.llguidance_tokenizer.vocab_size, "tokens")
        return bytes(self.llguidance_tokenizer.decode_bytes(tokens))

    def embeddings(self, texts: list[Any]) -> tuple[list[list[float]], int]:
        raise unsupported("This model makes no embeddings.")

    @on_model_thread
    def generate(self, request: ChoiceRequest) -> Generation:
        inputs, start = self._read_prompt(request)
        prompt = inputs["input_ids"][0].tolist()
        constraint = constraint_for(self, request.body, start)
        vocabulary_size = len(self._tokenizer)
        xtc_protected = [*self._tokenizer.encode("\n", add_special_tokens=False), *self.llguidance_tokenizer.eos_tokens]
        arguments = {
            **inputs,
            "max_tokens": request.max_tokens(prompt, self._limits.context),
            "sampler": make_sampler(request, vocabulary_size, xtc_protected),
            "logits_processors": make_logits_processors(request, vocabulary_size, constraint),
            "prefill_step_size": self._limits.step_size,
            "apc_manager": self._prefix_cache,
        }
        generation = Generation(len(prompt), start)
        generation.steps = stepped_on_model_thread(self._steps(request, generation, arguments, constraint))
        return generation

    def _read_prompt(self, request: ChoiceRequest) -> tuple[Body, ReplyStart]:
        """Returns the model's inputs, and where they leave the reply."""
        if not request.is_chat:
            return inputs_for(self._model, self._processor, request.body["prompt"], []), ReplyStart()
        prompt, start, urls = self._chat_prompt(request.body)
        if len(urls) > _MOST_IMAGES:
            raise RequestError(f"The chat has {len(urls)} images. Send {_MOST_IMAGES} at most.")
        images = [decode_image(url) for url in urls]
        return inputs_for(self._model, self._processor, prompt, images), start

    def _chat_prompt(self, body: Body) -> tuple[str, ReplyStart, list[str]]:
        """Returns a chat's prompt as text, where it leaves the reply, and the URLs of its images."""
        chat = Chat(body, self.markup)
        urls = take_image_urls(chat.messages)
        variables = {"enable_thinking": self.markup.reasoning is not None, **chat.variables}
        rendered = render_chat(self._processor, self._template, chat.messages, tools=chat.tools, **variables)
        prompt, start = chat.finish_prompt(rendered)
        return prompt, start, urls

    def _steps(
        self, request: ChoiceRequest, generation: Generation, arguments: Body, constraint: Constraint | None
    ) -> Steps:
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a character may span several tokens
        results = stream_generate(self._model, self._processor, prompt="", **arguments)
        is_finished = False
        try:
            for result in results:
                generation.cached_tokens = result.cached_tokens
                step = self._step(result, request.top_logprobs)
                if not step.finish_reason:
                    step.text = utf8.decode(self.llguidance_tokenizer.decode_bytes([step.token]))
                    if result.generation_tokens == arguments["max_tokens"]:
                        step.finish_reason = "length"
                if step.finish_reason:
                    # mlx-vlm stores the conversation only when its generator is run to the end.
                    list(results)
                    is_finished = True
                    if constraint:
                        constraint.raise_if_failed()
                yield step
        finally:
            results.close()
            if not is_finished:
                # A reply that is cut short never gives back its blocks, which could then never be evicted.
                self._prefix_cache.clear()

    def _step(self, result: Any, top_logprobs: int | None) -> Step:
        """Returns a token's step, without its text."""
        step = Step(result.token, "", result.finish_reason)
        if top_logprobs is not None:
            step.logprob = result.logprobs[result.token].item()
        if top_logprobs:
            likeliest = mx.argpartition(-result.logprobs, top_logprobs - 1)[:top_logprobs]
            step.top_logprobs = list(zip(likeliest.tolist(), result.logprobs[likeliest].tolist(), strict=True))
        return step
