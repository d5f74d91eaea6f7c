"""The policy of `end_to_end`: from one camera and the state to an action."""

import torch
from torch import Tensor, nn

#: For each size: every how-manieth pixel it looks at, and its channels.
SIZES = {"small": (4, [16, 32]), "large": (2, [64, 128, 256, 256])}


class Network(nn.Module):
    """`seen` sums what it was trained on, to show that two trainers did the same work."""

    seen: Tensor

    def __init__(self, size: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.stride, (first, *later) = SIZES[size]
        layers: list[nn.Module] = [nn.Conv2d(3, first, 4, 4), nn.ReLU()]
        for before, after in zip([first, *later], later, strict=False):
            layers += [nn.Conv2d(before, after, 3, 2 if size == "small" else 1, 1), nn.ReLU()]
            layers += [nn.AvgPool2d(2)] * (size == "large")
        self.vision = nn.Sequential(*layers, nn.Flatten())
        width = self.vision(torch.zeros(1, 3, 256 // self.stride, 256 // self.stride)).shape[1]
        self.head = nn.Sequential(nn.Linear(width + 7, 128), nn.ReLU(), nn.Linear(128, 7))
        self.register_buffer("seen", torch.zeros(3, dtype=torch.float64))

    def forward(self, image: Tensor, state: Tensor, action: Tensor) -> Tensor:
        """The loss. The image is bytes, or floats from 0 to 1."""
        image = image[..., :: self.stride, :: self.stride]
        image = image / 255 if image.dtype == torch.uint8 else image
        image = image.contiguous(memory_format=torch.channels_last)
        sums = [action.new_tensor(len(action)), image.sum(), action.abs().sum()]
        self.seen += torch.stack(sums)
        guess = self.head(torch.cat([self.vision(image), state], 1))
        return nn.functional.mse_loss(guess, action)
