"""An OpenAI server over llama-cpp-python, on a Unix socket, one request at a time.

It takes `--socket`, then any of `llama_cpp.Llama`'s arguments as `--name value`. Hostler always asks for a stream.
"""

import base64
import inspect
import json
import struct
import sys
import time
import uuid
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import Any

from llama_cpp import Llama

from .llama_model import Body, Generation, Model
from .serving import Handler, Refusal, Server


class LlamaHandler(Handler):
    _turn = Lock()

    def __init__(self, model: Model, *args: Any) -> None:
        self._model = model
        super().__init__(*args)

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self._turn:
            if self.path == "/v1/embeddings":
                self._embed(body)
            else:
                self._generate(body, chat=self.path == "/v1/chat/completions")

    def _embed(self, body: Body) -> None:
        try:
            vectors, tokens = self._model.embeddings(
                body["input"] if isinstance(body["input"], list) else [body["input"]]
            )
        except Refusal as refusal:
            return self.refuse(refusal)
        encode = _base64 if body.get("encoding_format") == "base64" else list
        data = [{"object": "embedding", "index": i, "embedding": encode(vector)} for i, vector in enumerate(vectors)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return self.send_json(200, {"object": "list", "model": body["model"], "data": data, "usage": usage})

    def _generate(self, body: Body, chat: bool) -> None:
        try:
            prompt = self._model.chat_prompt(body) if chat else self._model.text_prompt(body)
            generation = Generation(self._model, prompt, body)
        except Exception as error:  # templates and schemas raise all kinds
            return self.refuse(error)
        envelope = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if chat else "text_completion",
            "created": int(time.time()),
            "model": body["model"],
        }

        def send(text: str, finish_reason: str | None = None, **delta: str) -> None:
            output = {"delta": {**delta, "content": text}} if chat else {"text": text}
            self._event(json.dumps({**envelope, "choices": [{"index": 0, **output, "finish_reason": finish_reason}]}))

        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        send("", role="assistant")
        for text in filter(None, generation.texts(self._keep_alive)):
            send(text)
        send("", generation.finish_reason)
        self._event(json.dumps({**envelope, "choices": [], "usage": generation.usage}))
        return self._event("[DONE]")

    def _keep_alive(self) -> None:
        self.wfile.write(b": keepalive\n\n")

    def _event(self, data: str) -> None:
        self.wfile.write(f"data: {data}\n\n".encode())


def _base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _options(words: list[str]) -> dict[str, Any]:
    known = {"socket", *inspect.signature(Llama).parameters}
    if len(words) % 2:
        sys.exit("llama-cpp-python's `args` come in pairs, such as [--n_threads, 8].")
    options: dict[str, Any] = {"n_gpu_layers": -1, "flash_attn": True, "verbose": False}
    for flag, value in zip(words[::2], words[1::2], strict=True):
        name = flag.removeprefix("--").replace("-", "_")
        if name not in known:
            sys.exit(f"llama_cpp.Llama has no argument {name!r}. Remove it from `args`.")
        options[name] = value
        with suppress(ValueError):
            options[name] = json.loads(value)
    return options


def main() -> None:
    options = _options(sys.argv[1:])
    socket = options.pop("socket")
    Server(socket, partial(LlamaHandler, Model(**options))).serve_forever()


if __name__ == "__main__":
    main()
