"""The live page's static files. They hold nothing of the user's, so they need no key."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).with_name("ui")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'"
_HEADERS = {
    "content-security-policy": f"{_POLICY}; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

FILES = {f"/ui/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in _TYPES}
FILES |= dict.fromkeys(("/ui", "/ui/"), _FOLDER / "index.html")


async def _serve(request: Request) -> Response:
    file = FILES[request.scope["path"]]
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_TYPES[file.suffix])


ROUTES = [Route(path, _serve) for path in FILES]
