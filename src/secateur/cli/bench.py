"""`secateur bench`."""

from time import perf_counter
from typing import Annotated

from typer import Option

from secateur.cli import options
from secateur.cli.terminal import counted, print_json, printable, shape_text
from secateur.errors import OptionError
from secateur.runtime.timing import cpu_name, latencies


def bench(
    model: options.ModelFile,
    files: options.InputFiles = None,
    seconds: Annotated[float, Option("--seconds", metavar="S", help="How long to measure.")] = 2,
    preprocess: options.Preprocess = None,
    outputs: options.Outputs = None,
    shape: options.Shapes = None,
    threads: options.Threads = None,
    sparse: options.Sparse = options.SparseMode.auto,
    json: options.Json = False,
) -> None:
    """Measure a model's latency. Inputs without a file get noise."""
    import numpy as np

    from secateur.cli.feeds import gather_feeds
    from secateur.engine import compile

    if not 0 < seconds < np.inf:
        raise OptionError(f"--seconds must be positive and finite, not {seconds}")
    began = perf_counter()
    engine = compile(model, outputs=options.parse_outputs(outputs), threads=threads, sparse=sparse.value)
    feeds = gather_feeds(engine.inputs, files, shape, preprocess, invent=True)
    engine.run(feeds)
    first_result = perf_counter() - began
    (times,) = latencies([lambda: engine.run(feeds)], seconds)
    fastest, median, slow = (1e3 * np.quantile(times, [0, 0.5, 0.9])).tolist()
    kernels, sparse_kernels = len(engine.kernels), sum(kernel.sparse for kernel in engine.kernels)

    if json:
        print_json(
            {
                "median_ms": median,
                "min_ms": fastest,
                "p90_ms": slow,
                "runs": len(times),
                "first_result_ms": 1e3 * first_result,
                "shapes": {name: array.shape for name, array in feeds.items()},
                "threads": engine.threads,
                "cpu": cpu_name(),
            }
        )
        return
    shapes = ", ".join(f"{printable(name)} {shape_text(array.shape)}" for name, array in feeds.items())
    print(f"latency       {median:.3f} ms (median of {len(times)} runs; fastest {fastest:.3f}, 90% under {slow:.3f})")
    print(f"first result  {first_result:.2f} s, with loading and compiling")
    print(f"kernels       {kernels}, of which {sparse_kernels} sparse")
    print(f"inputs        {shapes}")
    print(f"machine       {cpu_name()}, {counted(engine.threads, 'thread')}")
