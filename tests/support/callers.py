"""Callers: miniatures that call the tool `weather` after a user's message, and give `ANSWER` after a tool's result.

    real.miniature("gemma-4-31B", engine, kind="callers")       its path, for a name in `NAMES`

They need no `tool_choice` and no `logit_bias`, only `temperature: 0`. The family's own layers run and keep their cache,
but the embeddings and the head are set by hand, so that each token follows from the last one, as the parrot's do.
"""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np

from support import miniatures
from support.vocabulary import END, Vocabulary

NAMES = ("Qwen3.5-35B-A3B", "gemma-4-31B")  # one with recurrent layers, and one with sliding windows
ANSWER = "It is sunny in Paris."

# Each script starts from the last token of a prompt.
_CALL = ["\n", "<tool_call>", '\n{"name": "weather", ', '"arguments": {"city": "Paris"}}\n', "</tool_call>", END]
_REPLY = ["\n\n", "It is", " sunny in", " Paris.", END]
_STEPS = [*pairwise(_CALL), *pairwise(_REPLY)]

# After a tool's result the prompt ends with an empty think block, which is how a caller knows that it is time to reply.
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{% set tool_call = c.function %}<tool_call>\n"
    '{"name": "{{ tool_call.name }}", "arguments": {{ tool_call.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if messages[-1].role == 'tool' %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_VOCABULARY = Vocabulary(miniatures.VOCABULARY.size, (*_CALL[2:4], *_REPLY[:-1]), _TEMPLATE)
_LOUD = 1000  # An embedding this large drowns out what the layers add to it.


def _scripted_tensor(name, shape):
    """Each step has a dimension of its own, which its first token's embedding sets and its second token's row reads."""
    if miniatures.is_final_norm(name):
        return np.ones(shape)
    if not (miniatures.is_embedding(name) or miniatures.is_head(name)):
        return miniatures.random_tensor(name, shape)
    rows = np.zeros(shape) if miniatures.is_head(name) else miniatures.random_tensor(name, shape)
    for dimension, (last, token) in enumerate(_STEPS):
        if miniatures.is_head(name):
            rows[_VOCABULARY.id(token), dimension] = 1
        else:
            rows[_VOCABULARY.id(last), dimension] = _LOUD
    return rows


if __name__ == "__main__":
    for each in NAMES:
        family = miniatures.shrunk(each).changed(tie_word_embeddings=False)
        miniatures.write(each, family, _VOCABULARY, _scripted_tensor, sys.argv[1], Path(sys.argv[2]))
