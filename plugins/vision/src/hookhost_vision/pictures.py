"""Decodes an image's file to RGB, as a viewer would show it."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from hookspecs import RequestError

FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP"
"""Pillow reads many more, some of them by running another program."""
MAX_PIXELS = 2**26
TOO_MANY_PIXELS = f"the image has more than {MAX_PIXELS:,} pixels"


def decode(file: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)  # This reads only the header.
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return _to_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise RequestError(TOO_MANY_PIXELS) from None
    except UnidentifiedImageError:
        raise RequestError("the image is not a JPEG, PNG, WebP, GIF or BMP file") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise RequestError(f"the image is broken: {error}") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # `convert` would clip its values, and not scale them.
        return image.point(lambda value: value / 257 + 0.5).convert("L").convert("RGB")
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image.convert("RGB")
