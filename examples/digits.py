"""Trains a small CNN on scikit-learn's digits, prunes it to 2:4 with ASP, trains it again and compiles it.

pip install 'secateur[torch]' scikit-learn
python examples/digits.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import secateur
from secateur.torch import ASP  # in place of `from apex.contrib.sparsity import ASP`


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def main() -> None:
    torch.manual_seed(0)
    pixels, classes = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(classes)
    held_out, training = torch.randperm(len(images)).tensor_split([360])

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    model = nn.Sequential(block(1, 16), block(16, 32, stride=2), block(32, 32), *head)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def train(epochs: int) -> None:
        batches = [rows for _ in range(epochs) for rows in training[torch.randperm(len(training))].split(64)]
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=len(batches))
        model.train()
        for rows in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            scheduler.step()
        model.eval()

    def report(stage: str, scores: torch.Tensor) -> None:
        print(f"{stage}: {(scores.argmax(1) == labels[held_out]).float().mean():.1%}")

    train(epochs=5)
    report("dense", model(images[held_out]))

    ASP.prune_trained_model(model, optimizer)
    report("pruned", model(images[held_out]))

    train(epochs=3)
    report("retrained", model(images[held_out]))

    engine = secateur.compile(secateur.load(model, images[:2]))
    report("compiled", torch.from_numpy(engine(images[held_out].numpy())))


if __name__ == "__main__":
    main()
