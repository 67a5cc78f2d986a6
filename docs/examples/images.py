"""Classify the images in a folder that has a subfolder for each class."""

import argparse

import torch
from torch import nn

import ringfeed


def make_loader(folder, size=224, batch_size=256, **options):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    image = ringfeed.Image("bytes", size, crop="random", flip=True, mean=mean, std=std)
    tensors = {"image": image, "label": "label"}
    photos = ringfeed.read(folder, "files")
    return ringfeed.Loader(photos, batch_size, shuffle=True, tensors=tensors, **options)


def train(loader, device, epochs, classes):
    """Yields each epoch's mean loss."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 4, stride=4), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, stride=2), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        losses = []
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        yield torch.stack(losses).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="on a disk or in a store")
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--size", type=int, default=224, help="a crop's side, in pixels")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with make_loader(args.folder, args.size, args.batch_size, device=device) as loader:
        for epoch, loss in enumerate(train(loader, device, args.epochs, args.classes)):
            print(f"epoch {epoch}: loss {loss:.4f}")
        print(loader.stats())


if __name__ == "__main__":
    main()
