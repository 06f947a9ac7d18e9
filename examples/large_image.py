"""Runs a network with InstanceNorm on a large image in little memory, and saves naive tiles beside Tensmith's.

    python examples/large_image.py [photo.jpg] [--memory-limit 50MB] [--output tiles.png]

It needs Pillow. The network's weights are random, so the colours mean nothing: look for the seams.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from PIL import Image, ImageDraw, ImageOps

import tensmith

CHANNELS = 32
NAIVE_TILE = 256


def network() -> onnx.ModelProto:
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        style (float[1, 3, height, width] image) => (float[1, 3, height, width] styled) {
            a = Conv<pads = [1, 1, 1, 1]>(image, first) b = InstanceNormalization(a, ones, zeros) skip = Relu(b)
            c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(skip, down) d = Relu(c)
            e = Conv<pads = [4, 4, 4, 4], dilations = [4, 4]>(d, wide) f = InstanceNormalization(e, ones, zeros)
            size = Shape(skip) g = Resize<mode = "linear">(f, , , size) h = Add(g, skip)
            i = Conv<pads = [1, 1, 1, 1]>(h, last) styled = Sigmoid(i)
        }""")
    generator = np.random.default_rng(0)
    arrays = {"ones": np.ones(CHANNELS), "zeros": np.zeros(CHANNELS)}
    for name, filters, depth in (
        ("first", CHANNELS, 3),
        ("down", CHANNELS, CHANNELS),
        ("wide", CHANNELS, CHANNELS),
        ("last", 3, CHANNELS),
    ):
        arrays[name] = generator.standard_normal((filters, depth, 3, 3)) / np.sqrt(9 * depth)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(a), name) for name, a in arrays.items())
    return model


def picture(path: Path | None, size: tuple[int, int]) -> Image.Image:
    if path:
        return ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    fractal = Image.effect_mandelbrot(size, (-2.1, -1.2, 1.1, 1.2), 60)
    return Image.merge(
        "RGB", (fractal, *(make("L").resize(size) for make in (Image.linear_gradient, Image.radial_gradient)))
    )


def naive_tiles(model: tensmith.Model, x: np.ndarray) -> np.ndarray:
    """Each tile is padded at its own edges and normalised by its own statistics."""
    y = np.empty(x.shape, np.float32)
    for top in range(0, x.shape[2], NAIVE_TILE):
        for left in range(0, x.shape[3], NAIVE_TILE):
            tile = (..., slice(top, top + NAIVE_TILE), slice(left, left + NAIVE_TILE))
            y[tile] = model(x[tile])
    return y


def side_by_side(results: dict[str, np.ndarray]) -> Image.Image:
    panels = [np.uint8(255 * y[0].transpose(1, 2, 0)) for y in results.values()]
    sheet = Image.fromarray(np.concatenate(panels, axis=1))
    for place, title in enumerate(results):
        corner = (place * panels[0].shape[1] + 16, 12)
        ImageDraw.Draw(sheet).text(corner, title, "white", font_size=32, stroke_width=2, stroke_fill="black")
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path, nargs="?", help="default: a made-up picture")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 960), help="of the made-up picture")
    parser.add_argument("--memory-limit", default="50MB")
    parser.add_argument("--output", type=Path, default=Path("tiles.png"))
    options = parser.parse_args()
    x = np.asarray(picture(options.photo, tuple(options.size)), np.float32).transpose(2, 0, 1)[None] / 255

    model = tensmith.compile(network(), memory_limit=options.memory_limit)
    with tempfile.TemporaryDirectory() as folder:
        # The output goes straight to a file, so it too may be larger than memory.
        exact = np.lib.format.open_memmap(Path(folder) / "styled.npy", "w+", np.float32, x.shape)
        model.run({"image": x}, out={"styled": exact})
        print(f"Tensmith's tiling is {model.tiling}")
        naive = naive_tiles(model, x)
        print(f"Naive tiles differ from it by up to {np.abs(naive - exact).max():.2f}, on a scale of 0 to 1")
        side_by_side({"Naive tiles": naive, f"Tensmith in {options.memory_limit}": exact}).save(options.output)
        del exact
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
