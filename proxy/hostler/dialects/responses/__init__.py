"""OpenAI's Responses API, without its stored state."""

from ..dialect import Route
from ..openai import error_body
from .requests import read_response

ROUTES = {"/v1/responses": Route("responses", read_response, error_body)}
