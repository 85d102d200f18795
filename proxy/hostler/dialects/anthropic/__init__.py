"""Anthropic's Messages API."""

from ..dialect import Route
from .replies import error_body
from .requests import read_count, read_messages

ROUTES = {
    "/v1/messages": Route("messages", read_messages, error_body),
    "/v1/messages/count_tokens": Route("count_tokens", read_count, error_body),
}

__all__ = ["ROUTES", "error_body"]
