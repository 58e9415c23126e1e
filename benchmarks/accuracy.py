"""Plots top-1 accuracy against measured speed-up, for files that `secateur prune` made of one classifier.

    secateur prune resnet50.onnx --calibration images/ --preprocess imagenet --speedup 1.4 --threads 2 -o 1.4.onnx
    python benchmarks/accuracy.py resnet50.onnx 1.4.onnx 2.onnx --images labelled/ --output docs/accuracy.svg

Each image's file is named for its class, as in 281.jpg. Answers come from ONNX Runtime, and speeds from one race.
"""

import argparse
from pathlib import Path

import numpy as np
from race import open_ort, parse_arguments, race

import secateur
from secateur.samples import PRESETS, find_images, read_image

GREEN = "#1a7f37"


def answers(path, images, threads):
    run, info = open_ort(str(path), threads), secateur.load(path).inputs[0]
    return np.array([run({info.name: PRESETS["imagenet"].prepare(read_image(x), info)})[0].argmax() for x in images])


def plot(points, title, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "secateur", "font.family": "sans-serif"}):
        figure = Figure((6.4, 3.6), layout="constrained")
        axes = figure.subplots()
        speedups, top1, _ = zip(*points)
        axes.plot(speedups, top1, "o", color=GREEN)
        for *point, name in points:
            axes.annotate(name, point, xytext=(0, 7), textcoords="offset points", ha="center", fontsize=9)
        axes.margins(0.1, 0.2)
        axes.set(title=title, xlabel="measured speed-up over the dense model in secateur", ylabel="top-1")
        axes.xaxis.set_major_formatter("{x:.1f}x")
        axes.yaxis.set_major_formatter("{x:.0%}")
        axes.grid(color="#eaeef2")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dense", type=Path)
    parser.add_argument("pruned", type=Path, nargs="+", help="each is labelled with its file's name")
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--title", default="")
    parser.add_argument("--output", type=Path, default=Path("accuracy.svg"))
    args = parse_arguments(parser)

    images, dense = find_images(args.images), str(args.dense)
    labels, paths = np.array([int(image.stem) for image in images]), [dense, *map(str, args.pruned)]
    entrants = [
        *((engine, path) for path in paths for engine in ("secateur", "ort")),
        *((x, dense) for x in args.peers),
    ]
    results, found = race([*dict.fromkeys(entrants)], args.threads, args.rounds), {}
    print("| Model | Over our dense | Over the fastest peer | Top-1 | Same answer |\n|---|--:|--:|--:|--:|")
    points = []
    for path, name in zip(paths, ["dense", *(path.stem for path in args.pruned)]):
        ours, found[path] = results["secateur", path], answers(path, images, args.threads)
        speedup, top1 = ours.speedup_over(results["secateur", dense]), np.mean(found[path] == labels)
        over_peers = min(ours.speedup_over(results[peer, dense]) for peer in args.peers)
        print(
            f"| {name} | {speedup:.2f}x | {over_peers:.2f}x | {top1:.1%} | {np.mean(found[path] == found[dense]):.1%} |"
        )
        points.append((speedup, top1, name))
    plot(points, args.title, args.output)


if __name__ == "__main__":
    main()
