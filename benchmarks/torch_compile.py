"""Races torch.compile(backend="secateur") on the networks of nets.py, in float32 at a batch of 1. It needs Linux.

    python benchmarks/torch_compile.py resnet50 --threads 1 2
    python benchmarks/torch_compile.py --routes

The first races it against torch.compile's default back end with freezing on, each in both memory formats.
The second compares our own three routes, on every network unless some are named: from ONNX, through
`secateur.load(module, x)`, and through torch.compile.

As in race.py, each engine has its own process, they take turns, and a speed-up is the median of the ratios
of each round. No time is reported unless the outputs match eager PyTorch's and all of the network was compiled.
"""

import argparse
import os
import sys
import time
import warnings
from functools import partial

import numpy as np
from race import TOLERANCE, TURN_SECONDS, Result, Workers

FORMATS = {"contiguous": "contiguous_format", "channels-last": "channels_last"}


def open_onnx(name, net, images, threads):
    from nets import onnx_file

    import secateur

    return secateur.compile(onnx_file(name), threads=threads), [x.numpy() for x in images]


def open_load(name, net, images, threads):
    import secateur

    return secateur.compile(secateur.load(net, images[0]), threads=threads), [x.numpy() for x in images]


def open_compile(backend, layout, name, net, images, threads):
    import torch

    memory_format = getattr(torch, FORMATS[layout])
    if images[0].ndim == 5 and memory_format == torch.channels_last:
        memory_format = torch.channels_last_3d
    run = torch.compile(net.to(memory_format=memory_format), backend=backend)
    return run, [x.contiguous(memory_format=memory_format) for x in images]


RIVALS = {
    f"{backend} {layout}": partial(open_compile, backend, layout)
    for backend in ("secateur", "inductor")
    for layout in FORMATS
}
ROUTES = {"ONNX": open_onnx, "load": open_load, "torch.compile": RIVALS["secateur contiguous"]}


def arrays(result):
    return [np.asarray(y) for y in (result if isinstance(result, tuple) else [result])]


def serve(pipe, engine, name, threads):
    """One engine's process. It times itself for as long as it is told."""
    os.environ["TORCHINDUCTOR_FREEZING"] = str(int(engine.startswith("inductor")))
    import nets
    import torch

    from secateur.errors import SecateurWarning

    warnings.simplefilter("error", SecateurWarning)
    torch.set_num_threads(threads)
    net = nets.module(name)
    images = [torch.randn(1, 3, *nets.NETS[name][1]) for _ in range(2)]
    with torch.no_grad():
        expected, began = arrays(net(images[1])), time.perf_counter()
        run, images = (RIVALS | ROUTES)[engine](name, net, images, threads)
        run(images[0])
        first = time.perf_counter() - began
        pipe.send((first, largest_error(arrays(run(images[1])), expected)))
        while seconds := pipe.recv():
            times, deadline = [], time.perf_counter() + seconds
            while len(times) < 2 or time.perf_counter() < deadline:
                began = time.perf_counter()
                run(images[len(times) % 2])
                times.append(time.perf_counter() - began)
            pipe.send(np.median(times[1:]))


def largest_error(outputs, expected):
    """As a share of an output's largest magnitude."""
    pairs = zip(outputs, expected, strict=True)
    return np.max(
        [np.abs(y - want).max() / np.abs(want).max() if y.shape == want.shape else np.inf for y, want in pairs]
    )


def race(engines, name, threads, rounds):
    results, errors = {}, {}
    with Workers() as workers:
        for engine in engines:
            first, errors[engine] = workers.start(engine, serve, engine, name, threads)
            if not errors[engine] <= TOLERANCE:
                sys.exit(f"{engine} differs from eager PyTorch by {errors[engine]:.1e}")
            results[engine] = Result(first, [])
        for _ in range(rounds):
            for engine, result in results.items():
                result.rounds.append(workers.ask(engine, TURN_SECONDS))
    for engine, result in results.items():
        print(
            f"  {engine:22} {result.milliseconds:8.2f} ms   "
            f"first result after {result.first_result:5.1f} s   error {errors[engine]:.0e}"
        )
    return results


def main():
    from nets import NETS

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(NETS)}")
    parser.add_argument("--routes", action="store_true", help="compare with ONNX and load, not the default back end")
    parser.add_argument("--threads", type=int, nargs="+", default=[2])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if strangers := set(args.models).difference(NETS):
        parser.error(f"there is no network {min(strangers)!r}")

    for name in args.models or (NETS if args.routes else ["resnet50"]):
        for threads in args.threads:
            print(f"{name}, {threads} thread(s)", flush=True)
            results = race(ROUTES if args.routes else RIVALS, name, threads, args.rounds)
            if args.routes:
                for route in ("load", "torch.compile"):
                    print(f"  {route} runs at {results[route].speedup_over(results['ONNX']):.2f}x the speed from ONNX")
                continue
            for layout in FORMATS:
                speedup = min(results[f"secateur {layout}"].speedup_over(results[f"inductor {x}"]) for x in FORMATS)
                print(f"  secateur {layout} runs at {speedup:.2f}x the default back end in its better format")


if __name__ == "__main__":
    main()
