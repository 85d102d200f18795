"""The dialect of Anthropic's Messages API."""

from ..dialect import Dialect, Route, View
from .listing import all_models, one_model
from .replies import error_body
from .requests import read_count, read_messages

DIALECT = Dialect(
    error_body,
    routes={
        "/v1/messages": Route("messages", read_messages),
        "/v1/messages/count_tokens": Route("count_tokens", read_count),
    },
    views={"/v1/models": View(all_models), "/v1/models/{name:path}": View(one_model)},
    prefixes=("/v1/messages",),
    header=b"anthropic-version",
)
