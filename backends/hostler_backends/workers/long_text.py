"""Tokenizes very long texts piece by piece. A tokenizer takes over 100 bytes of memory for each character at once."""

from collections.abc import Callable, Iterator

from .model import too_long

_PIECE_CHARACTERS = 2**16
_USUAL_CHARACTERS_PER_TOKEN = 5
_TOKENS_PER_CUT = 4  # the most that cutting a text in two adds to its tokens

Tokenizer = Callable[[str], list[int]]


def tokenize_in_pieces(text: str, tokenize: Tokenizer) -> list[int]:
    """The tokens of a text. For a very long one they may differ from the prompt's own around each cut."""
    return [token for piece in _pieces(text) for token in tokenize(piece)]


def refuse_if_too_long(text: str, tokenize: Tokenizer, context: int) -> None:
    """Raises for a text that is far longer than the context, having read only as much of it as shows that."""
    if len(text) <= max(context * _USUAL_CHARACTERS_PER_TOKEN, _PIECE_CHARACTERS):
        return
    tokens = 0
    characters = 0
    for piece in _pieces(text):
        tokens += len(tokenize(piece)) - _TOKENS_PER_CUT
        characters += len(piece)
        if tokens > context:
            raise too_long(tokens * len(text) // characters, context)


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARACTERS
        if end < len(text):
            # Most tokenizers begin a new token at a space.
            end = max(text.rfind(" ", start + _PIECE_CHARACTERS // 2, end), 0) or end
        yield text[start:end]
        start = end
