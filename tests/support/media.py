"""Images and recordings for the tests to send."""

import base64
import io
import wave


def image_part(colour, size=(64, 64), mode="RGB", image_format="PNG"):
    """A message's part with an image of one colour."""
    from PIL import Image

    file = io.BytesIO()
    Image.new(mode, size, colour).save(file, image_format)
    return part_of(file.getvalue())


def part_of(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}


def about(*parts, text="What is this?"):
    """A chat of one message, which has these parts and then the text."""
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def silence(seconds, rate=22_050):
    """A WAV file."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(2)
        writer.setframerate(rate)
        writer.writeframes(bytes(2 * rate * seconds))
    return file.getvalue()
