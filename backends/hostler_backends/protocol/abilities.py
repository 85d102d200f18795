"""What a request may need of a variant. A request goes only to variants that have all that it needs."""

from enum import StrEnum


class Ability(StrEnum):
    """One thing that a variant may be able to do. Each value completes "this variant can't ..."."""

    GENERATE = "generate text"
    EMBED = "make embeddings"
    RERANK = "rerank"
    TRANSCRIBE = "transcribe speech"
    SPEAK = "make speech"
    IMAGES = "see images"
    TOOLS = "call tools"
    JSON = "follow a response_format"
    CHOICES = "give several choices"
    LOGPROBS = "report logprobs"
    ECHO = "take `echo`, or a `suffix` unless the prompt is one text"
    INFILL = "fill in the middle"
    TOKENIZE = "tokenize"
    JSON_BESIDE_TOOLS = "offer tools beside a response_format"
    LOGPROBS_BESIDE_TOOLS = "report logprobs beside tools"
    LLAMA_SAMPLING = (
        "take llama.cpp's own `grammar` and samplers, such as mirostat, DRY, `typical_p` and `repeat_last_n`"
    )
    XTC = "sample with XTC"
    SERVICES = "take `functions`, `best_of`, `min_tokens`, `web_search_options`, audio or guided decoding"
    CONTINUE = "continue an assistant message (a command or a server needs `continues: true`)"
    CONTINUE_REASONING = "continue its reasoning"


CONTINUING = frozenset({Ability.CONTINUE, Ability.CONTINUE_REASONING})
