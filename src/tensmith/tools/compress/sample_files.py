"""Calibration data in files: .npz, .npy, and photos."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensmith.errors import InputError, quoted
from tensmith.files import quoted_path
from tensmith.graph.dtypes import FLOAT32, UINT8, Array
from tensmith.runtime.feeds import shape_text
from tensmith.runtime.program import Port
from tensmith.tools.compress.texts import Tokenizing
from tensmith.tools.measure.array_files import read_feeds
from tensmith.tools.measure.feeds import Feeds, choose_shapes

_ARRAYS = (".npy", ".npz")
_PHOTOS = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".pfm")
_TEXTS = (".txt",)
_MODES = {1: "L", 3: "RGB"}
# Filters overshoot black and white by up to this share.
_BEYOND_WHITE = 0.25


@dataclass(frozen=True)
class Normalization:
    """A photo becomes (pixel - mean) / std, with white at 1. Each is one number, or one for each channel."""

    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None

    def applied(self, pixels: Array) -> Array:
        if self.mean is None or self.std is None:
            raise InputError(
                "photos need the mean and std that the model was trained with, for pixels from 0 to 1: "
                "ImageNet's are --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
            )
        mean, std = (np.asarray(numbers, FLOAT32).ravel() for numbers in (self.mean, self.std))
        if not {mean.size, std.size} <= {1, pixels.shape[-1]}:
            raise InputError(f"the mean and the std must each be 1 or {pixels.shape[-1]} numbers")
        if not all(0 <= m <= 1 for m in mean) or not all(0 < s < math.inf for s in std):
            raise InputError("the mean must be from 0 to 1 and the std above 0; divide those for bytes by 255")
        return np.asarray((pixels - mean) / std)


def read_samples(
    path: str, ports: Sequence[Port], normalization: Normalization, texts: Tokenizing | None
) -> Iterator[tuple[str, Feeds]]:
    """The samples in a file, or in a folder and its subfolders, each with its quoted path."""
    files = [Path(path)]
    if files[0].is_dir():
        suffixes = _ARRAYS + (_TEXTS if texts else _PHOTOS)
        found = (file for file in Path(path).rglob("*") if file.suffix.lower() in suffixes and file.is_file())
        files = sorted(file for file in found if not any(p.startswith(".") for p in file.relative_to(path).parts))
        if not files:
            kind = ".txt" if texts else "photo"
            raise InputError(f"the calibration folder {quoted_path(path)} has no .npy, .npz or {kind} in it")
        if sorted(file.name for file in files) == sorted(f"{port.name}.npy" for port in ports):
            yield quoted_path(path), read_feeds([f"{file.stem}={file}" for file in files], ports)
            return
        # A folder is often sorted by class, and only its start may be read.
        files = [files[place] for place in np.random.default_rng(0).permutation(len(files))]
    for file in files:
        if (suffix := file.suffix.lower()) in _PHOTOS:
            yield quoted_path(file), _photo(file, ports, normalization)
        elif texts and suffix in _TEXTS:
            yield from texts.read(file)
        elif suffix in _TEXTS or (texts and suffix not in _ARRAYS):
            raise InputError(
                f"to calibrate on {quoted_path(file)}, give a tokenizer and a .txt with a text on each line"
            )
        else:
            yield quoted_path(file), read_feeds([str(file)], ports)


def _photo(path: Path, ports: Sequence[Port], normalization: Normalization) -> Feeds:
    """Turned upright, scaled to cover the input and cropped about its centre."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise InputError("reading photos needs Pillow: pip install 'tensmith[photos]'") from None
    if len(ports) != 1 or len(ports[0].shape or ()) != 4 or ports[0].dtype is None:
        takes = ", ".join(f"{quoted(port.name)} {shape_text(port.shape)}" for port in ports)
        raise InputError(f"photos suit a model with one input of rank 4; this one takes {takes}")
    name, dtype = ports[0].name, ports[0].dtype
    shape = choose_shapes(ports)[name]
    channels_first = shape[1] in _MODES
    channels, height, width = shape[1:] if channels_first else (shape[3], *shape[1:3])
    if channels not in _MODES:
        raise InputError(f"photos have 1 or 3 channels; input {quoted(name)} is {shape_text(ports[0].shape)}")
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode[0] in "IF":  # `convert` would clip it at 255.
                grey = ImageOps.fit(
                    Image.fromarray(_with_white_at_one(np.asarray(image), image.mode, path)), (width, height)
                )
                pixels = np.repeat(np.asarray(grey)[..., None], channels, 2)
            else:
                pixels = np.atleast_3d(
                    np.asarray(ImageOps.fit(image.convert(_MODES[channels]), (width, height)))
                ) / np.float32(255)
    except InputError:
        raise
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the photo {quoted_path(path)}: {quoted(str(error))}") from None
    pixels = np.rint(pixels * 255).clip(0, 255) if dtype == UINT8 else normalization.applied(pixels)
    return {name: np.ascontiguousarray((pixels.transpose(2, 0, 1) if channels_first else pixels)[None], dtype)}


def _with_white_at_one(pixels: Array, mode: str, path: Path) -> Array:
    """Whole numbers count as 16 bits. Floats have no white of their own, and by custom it is 1."""
    white, finite = 1 if mode == "F" else 2**16 - 1, pixels[np.isfinite(pixels)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    if low < -_BEYOND_WHITE * white or high > (1 + _BEYOND_WHITE) * white:
        raise InputError(
            f"the photo {quoted_path(path)} has values from {low:g} to {high:g}, not from 0 to {white}; "
            "scale it as the model wants, and save it as .npy"
        )
    return np.asarray(pixels / np.float32(white), FLOAT32)
