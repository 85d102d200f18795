"""Takes the images out of a chat's messages, and decodes them.

mlx-vlm fetches or opens any string that it is given as an image. So it gets only pixels, which come from `data:` URLs.
"""

import base64
import io
import math
from typing import Any

from PIL import Image, ImageOps

from ..protocol.messages import IMAGE_PARTS
from .model import Body, RequestError, unsupported

MOST_PIXELS = 1920 * 1080  # A larger image is scaled down, which bounds the memory of the model's image encoder.
MOST_DECODED_PIXELS = 50_000_000  # A small file can hold a huge image, so this is checked before it is decoded.

# Pillow hands some of its other formats to programs such as Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_UNREADABLE = "An image can't be read. Send a PNG, JPEG, WebP, GIF or BMP file as a base64 `data:` URL."


def take_image_urls(messages: list[Body]) -> list[str]:
    """Puts the mark that templates look for in the place of each image, and returns the images' URLs in order."""
    urls = []
    for message in messages:
        if isinstance(message["content"], str):
            continue
        parts = []
        for part in message["content"]:
            if part["type"] in IMAGE_PARTS:
                image = part.get("image_url", part.get("image"))
                urls.append(image["url"] if isinstance(image, dict) else image)
                parts.append({"type": "image"})
            elif part["type"] == "text":
                parts.append({"type": "text", "text": part["text"]})
            else:
                raise unsupported(f"mlx-vlm takes text and images here, and no `{part['type']}` part.")
        message["content"] = parts
    return urls


def decode_image(url: str) -> Any:
    """Returns the image in a `data:` URL: upright, in RGB, and with at most `MOST_PIXELS`."""
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise RequestError(_UNREADABLE)
    try:
        image = Image.open(io.BytesIO(base64.b64decode(data)), formats=_FORMATS)
        if image.width * image.height > MOST_DECODED_PIXELS:
            raise Image.DecompressionBombError
        return _on_white(ImageOps.exif_transpose(_scaled_down(image)))
    except Image.DecompressionBombError:
        raise RequestError(f"An image has over {MOST_DECODED_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, ValueError, SyntaxError):  # Pillow raises the last for a broken PNG.
        raise RequestError(_UNREADABLE) from None


def _scaled_down(image: Any) -> Any:
    scale = math.sqrt(MOST_PIXELS / (image.width * image.height))
    if scale < 1:
        image.thumbnail((max(int(image.width * scale), 1), max(int(image.height * scale), 1)))
    return image


def _on_white(image: Any) -> Any:
    """Merely dropping the alpha channel would turn black lines on a clear ground into a black square."""
    ground = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(ground, image.convert("RGBA")).convert("RGB")
