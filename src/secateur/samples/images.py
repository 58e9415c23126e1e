"""Finds and opens images, as cameras, scanners and editors save them."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from secateur.errors import InputError, SecateurWarning

IMAGE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")

#: By EXIF orientation. Pillow's own `exif_transpose` also rewrites the other tags, and fails on those that are odd.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB, and white where it is transparent."""
    picture: Image.Image
    try:
        # Cameras pass the size that Pillow warns of. It still refuses twice that.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning), path.open("rb") as file:
            picture = Image.open(file)
            picture.load()
            turn = _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except UnidentifiedImageError as error:
        raise InputError(f"{path} is not an image, and its name does not end in .npy or .npz") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error

    if picture.mode == "F":
        raise InputError(f"{path} holds floating-point pixels, whose range is unknown")
    if turn is not None:
        picture = picture.transpose(turn)
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255.
        picture = Image.fromarray((np.asarray(picture).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def find_images(folder: Path) -> list[Path]:
    """The images in a folder and below it, in a fixed order. Hidden and other files are passed over."""
    if not (paths := sorted(_walk(folder))):
        raise InputError(f"there are no images in {folder}: no name ends in {', '.join(IMAGE_SUFFIXES)}")
    return paths


def _walk(folder: Path) -> Iterator[Path]:
    """Follows links to folders, of which data sets are often made, but visits each folder once."""

    def skip(error: OSError) -> None:
        warnings.warn(f"skipped the folder {error.filename}: {error.strerror}", SecateurWarning, stacklevel=2)

    visited: set[str] = set()
    for parent, folders, files in os.walk(folder, onerror=skip, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, x) for x in files if not x.startswith(".") and x.lower().endswith(IMAGE_SUFFIXES))
