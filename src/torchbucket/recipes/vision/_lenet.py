"""LeNet-5, with ReLU and max pooling as is usual today."""

from torch import nn


class LeNet5(nn.Sequential):
    def __init__(self, num_classes: int = 10, channels: int = 1, image_size: int = 28) -> None:
        side = (image_size // 2 - 4) // 2
        if side < 1:
            raise ValueError(f"LeNet-5 needs an image_size of at least 12, not {image_size}")
        super().__init__(
            nn.Conv2d(channels, 6, 5, padding=2),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(16 * side * side, 120),
            nn.ReLU(),
            nn.Linear(120, 84),
            nn.ReLU(),
            nn.Linear(84, num_classes),
        )
