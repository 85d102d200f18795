"""The dialect of OpenAI's Responses API. It stores no responses, so each request brings its whole history."""

from ..dialect import Dialect, Route
from ..openai.replies import error_body
from .requests import read_response

DIALECT = Dialect(error_body, routes={"/v1/responses": Route("responses", read_response)})
