"""Train the example model on Fashion-MNIST, and write the model and its sample images.

Usage: python example/train.py [--dataset FOLDER] [--epochs N]

Needs torch, onnx and pillow, in an environment apart from ptqflow's. The data set comes from
Debian's dataset-fashion-mnist package (Zalando Research, MIT licence).
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

ROOT = Path(__file__).resolve().parent.parent
CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot".split()
MEAN, STD = 0.286, 0.353
BATCH = 128


def read_split(folder: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    def read(kind: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{prefix}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def as_tensors(images: np.ndarray, labels: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    pixels = torch.tensor(images[:, None], dtype=torch.float32)
    return (pixels / 255 - MEAN) / STD, torch.tensor(labels, dtype=torch.int64)


def conv(cin: int, cout: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    layer = nn.Conv2d(cin, cout, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(cout))


class InvertedResidual(nn.Module):
    def __init__(self, cin: int, wide: int, cout: int, stride: int = 1) -> None:
        super().__init__()
        self.expand = conv(cin, wide)
        self.depthwise = conv(wide, wide, 3, stride, groups=wide)
        self.project = conv(wide, cout)
        self.residual = cin == cout and stride == 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.project(self.depthwise(self.expand(x).relu()).relu())
        return x + y if self.residual else y


class FashionNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(1, 64, 3, stride=2)
        self.blocks = nn.Sequential(
            InvertedResidual(64, 128, 64),
            InvertedResidual(64, 128, 64),
            InvertedResidual(64, 192, 112, stride=2),
            InvertedResidual(112, 384, 112),
            InvertedResidual(112, 384, 112),
        )
        self.head = conv(112, 384)
        self.classifier = nn.Linear(384, len(CLASSES))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.head(self.blocks(self.stem(x).relu())).relu()
        return self.classifier(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def train(net: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> None:
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.05)
    steps = epochs * -(-len(images) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    net.train()
    for epoch in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH):
            x = images[batch]
            x = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(3), x)
            loss = nn.functional.cross_entropy(net(x), labels[batch], label_smoothing=0.05)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}", flush=True)
    net.eval()


def write_images(images: np.ndarray, labels: np.ndarray, per_class: int, folder: Path) -> None:
    for label, name in enumerate(CLASSES):
        # The numeric prefix makes the folders sort in the order of the model's classes.
        members = folder / f"{label}-{name}"
        members.mkdir(parents=True, exist_ok=True)
        for index in np.flatnonzero(labels == label)[:per_class]:
            Image.fromarray(images[index]).save(members / f"{index:05d}.png", optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the embedded example.")
    parser.add_argument("--dataset", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    training, test = read_split(args.dataset, "train"), read_split(args.dataset, "t10k")

    data = ROOT / "data" / "fashion"
    write_images(*training, 20, data / "calibration")
    write_images(*test, 100, data / "evaluation")

    torch.manual_seed(0)
    net = FashionNet().to(memory_format=torch.channels_last)
    train(net, *as_tensors(*training), args.epochs)
    images, labels = as_tensors(*test)
    with torch.no_grad():
        predicted = torch.cat([net(batch).argmax(1) for batch in images.split(BATCH)])
    print(f"test top-1: {100 * (predicted == labels).float().mean():.2f}%")

    (ROOT / "models").mkdir(exist_ok=True)
    torch.onnx.export(
        net,
        images[:1],
        ROOT / "models" / "fashion.onnx",
        dynamo=False,
        opset_version=17,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "N"}, "logits": {0: "N"}},
    )


if __name__ == "__main__":
    main()
