"""The list of operators that ends docs/pytorch.md, from their declarations."""

from textwrap import fill

from secateur.frontends.torch.operators import OPERATORS


def operator_list() -> str:
    names = sorted({name.split(".")[1] for name in OPERATORS}, key=lambda name: (name.lstrip("_"), name))
    return fill(", ".join(f"`{name}`" for name in names), 120) + "\n"


if __name__ == "__main__":
    print(operator_list(), end="")
