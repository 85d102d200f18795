"""Serves the live page's static files. They hold nothing of the user's, so they need no key."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).with_name("ui")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

# The page may load and contact nothing but this Hostler, and no other page may frame it.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

# The file for each URL path.
FILES = {f"/ui/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in _MEDIA_TYPES}
FILES["/ui"] = _FOLDER / "index.html"
FILES["/ui/"] = _FOLDER / "index.html"


async def _serve_file(request: Request) -> Response:
    file = FILES[request.scope["path"]]
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])


ROUTES = [Route(path, _serve_file) for path in FILES]
