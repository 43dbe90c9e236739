"""Classifies photographs with an ImageNet network, in one round trip.

    python examples/classify.py resnet50.onnx cat.jpg

It needs `pip install "convserve[onnx]" pillow`, and a running server. docs/programs.md says how to get such a file.
"""

import argparse
import uuid
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from convserve.client import connect

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def prepared(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image)
    # Pillow's conversion to RGB clips wider pixels at 255, and does not scale them.
    if upright.mode.startswith("I;16"):
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    elif upright.mode in ("I", "F"):
        raise SystemExit(f"{path} has 32-bit pixels, whose range is unknown; save it with 8 or 16 bits")
    square = ImageOps.fit(upright.convert("RGB"), (224, 224))
    return ((np.asarray(square) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("photographs", type=Path, nargs="+")
    parser.add_argument(
        "--labels", type=Path, help="a text file with the name of one class on each line, in the network's order"
    )
    given = parser.parse_args()
    labels = given.labels.read_text().splitlines() if given.labels else [f"class {number}" for number in range(1000)]

    with connect() as c:
        # Under a fixed name, another run would replace this one's program.
        net = c.load_onnx(given.model, name=f"classifier-{uuid.uuid4()}", dtype="float16")
        try:
            logits = net(np.stack([prepared(path) for path in given.photographs]).astype(np.float16))
        finally:
            c.remove_program(net.name)
        probabilities = c.softmax(logits.astype(np.float32))
    for path, row in zip(given.photographs, probabilities, strict=True):
        print(f"{path}: " + ", ".join(f"{labels[number]} {row[number]:.0%}" for number in np.argsort(-row)[:5]))


if __name__ == "__main__":
    main()
