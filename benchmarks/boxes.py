"""Counts how many of a dense YOLOX's boxes a pruned one still finds. Both run in ONNX Runtime.

    python benchmarks/boxes.py yolox_nano.onnx pruned.onnx --images photographs/

A box is found if the other model has one of its class that overlaps it by half. Scores near a threshold cross it at the
slightest change, so the count is also given with a lower threshold for the pruned model.
"""

import argparse
from pathlib import Path

import numpy as np
from race import open_ort

import secateur
from secateur.samples import PRESETS, find_images, read_image

STRIDES = 8, 16, 32
SCORE, LENIENT_SCORE, SUPPRESSED, MATCHED = 0.5, 0.3, 0.45, 0.5


def overlaps(box, others):
    """Intersection over union, of boxes given as left, top, right, bottom and class. Other classes get 0."""
    sides = np.minimum(box[2:4], others[:, 2:4]) - np.maximum(box[:2], others[:, :2])
    common = sides.clip(0).prod(1)
    union = (box[2:4] - box[:2]).prod() + (others[:, 2:4] - others[:, :2]).prod(1) - common
    return common / union * (others[:, 4] == box[4])


def detections(rows, height, width, least):
    cells = np.array([(x, y, s) for s in STRIDES for y in range(height // s) for x in range(width // s)])
    centres, sizes = (rows[:, :2] + cells[:, :2]) * cells[:, 2:], np.exp(rows[:, 2:4]) * cells[:, 2:]
    boxes = np.column_stack([centres - sizes / 2, centres + sizes / 2, rows[:, 5:].argmax(1)])
    scores, kept = rows[:, 4] * rows[:, 5:].max(1), np.zeros((0, 5))
    for box in boxes[np.argsort(-scores)[: np.count_nonzero(scores >= least)]]:
        if not (overlaps(box, kept) > SUPPRESSED).any():
            kept = np.vstack([kept, box])
    return kept


def found(wanted, among):
    return sum((overlaps(box, among) >= MATCHED).any() for box in wanted)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dense")
    parser.add_argument("pruned")
    parser.add_argument("--images", type=Path, required=True)
    args = parser.parse_args()

    info, counts = secateur.load(args.dense).inputs[0], np.zeros(5, int)
    runs, size = [open_ort(path, 2) for path in (args.dense, args.pruned)], info.shape[2:]
    for image in find_images(args.images):
        before, after = (run({info.name: PRESETS["yolox"].prepare(read_image(image), info)})[0][0] for run in runs)
        old, new = detections(before, *size, SCORE), detections(after, *size, SCORE)
        lenient, doubted = detections(after, *size, LENIENT_SCORE), detections(before, *size, LENIENT_SCORE)
        counts += len(old), found(old, new), found(old, lenient), len(new), len(new) - found(new, doubted)
    old, strict, lenient, new, invented = counts
    print(f"of {old} boxes that score {SCORE} or more, the pruned model finds {strict} ({strict / old:.1%}),")
    print(f"and {lenient} ({lenient / old:.1%}) with a score of {LENIENT_SCORE} or more;")
    print(f"of its own {new}, the dense model lacks {invented} even at {LENIENT_SCORE}")


if __name__ == "__main__":
    main()
