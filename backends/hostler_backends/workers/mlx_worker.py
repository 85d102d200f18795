"""mlx-lm's server on a Unix socket, with a context limit and OpenAI's reply shapes.

Everything that touches mlx-lm's private names is in this file. It takes `--socket` and three limits, then any
of `mlx_lm.server`'s own arguments.
"""

import argparse
import sys
from functools import partial
from threading import Thread
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm import server

from .serving import Handler, Refusal, Server, room_for_reply


class _Refused(BaseException):
    """Not an Exception, so that it gets past the handler that would turn it into a bare 404."""


class PromptCache(server.LRUPromptCache):  # type: ignore[misc]
    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        cache, rest = super().fetch_nearest_cache(model, tokens)
        if rest:
            return cache, rest
        # A prompt with nothing left to read kills the generation thread.
        cache, rest = super().fetch_nearest_cache(model, tokens[:-1])
        return cache, rest + tokens[-1:]


class Generator(server.ResponseGenerator):  # type: ignore[misc]
    def __init__(self, provider: Any, context: int, kept_bytes: int) -> None:
        self.context = context
        super().__init__(provider, PromptCache(provider.cli_args.prompt_cache_size, kept_bytes))

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().generate(*args, **kwargs)
        except Exception as error:
            if self.generation_available():
                raise _Refused(error) from None
            raise

    def _tokenize(self, tokenizer: Any, request: Any, args: Any) -> Any:
        """The last step whose errors cost only this request; after it they kill the generation thread."""
        if not isinstance(request.prompt, str):
            raise Refusal("mlx-lm takes `prompt` as one string.")
        result = super()._tokenize(tokenizer, request, args)
        prompt, vocabulary = result[0], len(tokenizer._tokenizer)
        if not isinstance(prompt, list):
            raise Refusal("`chat_template_kwargs` may set only the template's own variables.")
        if not all(0 <= token < vocabulary for token in args.logits.logit_bias or ()):
            raise Refusal(f"`logit_bias` takes token ids from 0 to {vocabulary - 1}.")
        if args.sampling.top_k >= tokenizer.vocab_size:
            args.sampling.top_k = 0
        args.max_tokens = min(args.max_tokens, room_for_reply(len(prompt), self.context))
        server._make_sampler(args, tokenizer)
        server._make_logits_processors(args)
        return result


class MlxHandler(Handler, server.APIHandler):  # type: ignore[misc]
    def __init__(self, generator: Generator, *args: Any) -> None:
        self._role_sent = False
        server.APIHandler.__init__(self, generator, *args, system_fingerprint=f"mlx-lm-{mlx_lm.__version__}")

    def handle_completion(self, request: Any, stop_words: list[str]) -> None:
        try:
            super().handle_completion(request, stop_words)
        except _Refused as refused:
            self.refuse(refused.args[0])

    def generate_response(self, *args: Any, **kwargs: Any) -> Any:
        response = super().generate_response(*args, **kwargs)
        delta = response["choices"][0].get("delta", {})
        if "reasoning" in delta:
            delta["reasoning_content"] = delta.pop("reasoning")
        if self._role_sent:  # clients that add deltas up would read "assistantassistant"
            delta.pop("role", None)
        self._role_sent = True
        return response

    def completion_usage_response(self, *args: Any) -> Any:
        return {**super().completion_usage_response(*args), "object": self.object_type}


def serve(options: argparse.Namespace, host: str, port: int, provider: Any) -> None:
    mx.set_cache_limit(options.buffer_cache)
    generator = Generator(provider, options.context, options.kept_bytes)
    Thread(target=Server(options.socket, partial(MlxHandler, generator)).serve_forever, daemon=True).start()
    generator.join()
    sys.exit("mlx-lm's generation thread has ended.")


def main() -> None:
    seams = [
        (server, "_make_sampler"),
        (server, "_make_logits_processors"),
        (server.ResponseGenerator, "_tokenize"),
        (server.APIHandler, "completion_usage_response"),
    ]
    if gone := [name for owner, name in seams if not hasattr(owner, name)]:
        sys.exit(f"mlx-lm {mlx_lm.__version__} lacks {', '.join(gone)}. Install 'mlx-lm>=0.32.2,<0.33'.")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--socket", required=True)
    for limit in ("--context", "--buffer-cache", "--kept-bytes"):
        parser.add_argument(limit, type=int, required=True)
    options, sys.argv[1:] = parser.parse_known_args()
    server.run = partial(serve, options)  # its main() parses its arguments and then calls this
    server.main()


if __name__ == "__main__":
    main()
