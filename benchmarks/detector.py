"""A detector of YOLO's kind: a backbone of split stages, a feature pyramid both ways, and heads without anchors."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

CLASSES, BINS, STRIDES = 80, 16, (8, 16, 32)


def conv(before: int, after: int, size: int = 1, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(after, 1e-3, momentum=None), nn.SiLU())


class Stage(nn.Module):
    """Half of the channels go through a chain of blocks, and the result of every block is kept."""

    def __init__(self, before, after, depth=1, residual=False):
        super().__init__()
        half, self.residual = after // 2, residual
        self.enter, self.leave = conv(before, after), conv(after + depth * half, after)
        self.blocks = nn.ModuleList(nn.Sequential(conv(half, half, 3), conv(half, half, 3)) for _ in range(depth))

    def forward(self, *inputs):
        x = self.enter(torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0])
        parts = list(x.split(self.enter[0].out_channels // 2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Pools(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.enter, self.leave = conv(width, width // 2), conv(2 * width, width)

    def forward(self, x):
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.leave(torch.cat(parts, 1))


def head(before: int, hidden: int, after: int) -> nn.Module:
    return nn.Sequential(conv(before, hidden, 3), conv(hidden, hidden, 3), nn.Conv2d(hidden, after, 1))


class Detector(nn.Module):
    """Gives (batch, 4 + classes, cells): each cell's box, as centre and size in pixels, and its scores."""

    def __init__(self, side=640, width=16):
        super().__init__()
        *_, fine, middle, coarse = widths = [width << level for level in range(5)]
        self.stem, self.pools = conv(3, width, 3, 2), Pools(coarse)
        self.stages = nn.ModuleList(
            nn.Sequential(conv(before, after, 3, 2), Stage(after, after, depth, residual=True))
            for (before, after), depth in zip(pairwise(widths), (1, 2, 2, 1), strict=True)
        )
        self.up = nn.ModuleList([Stage(coarse + middle, middle), Stage(middle + fine, fine)])
        self.shrink = nn.ModuleList([conv(fine, fine, 3, 2), conv(middle, middle, 3, 2)])
        self.down = nn.ModuleList([Stage(fine + middle, middle), Stage(middle + coarse, coarse)])
        self.edges = nn.ModuleList(head(each, 4 * BINS, 4 * BINS) for each in widths[2:])
        self.scores = nn.ModuleList(head(each, max(fine, CLASSES), CLASSES) for each in widths[2:])
        self.expectation = nn.Conv2d(BINS, 1, 1, bias=False).requires_grad_(False)
        self.expectation.weight.copy_(torch.arange(BINS).reshape(1, BINS, 1, 1))
        grids = [torch.cartesian_prod(*[torch.arange(side // stride) + 0.5] * 2).flip(1).T for stride in STRIDES]
        self.register_buffer("centres", torch.cat(grids, 1))
        self.register_buffer("strides", torch.cat([torch.full((1, (side // n) ** 2), float(n)) for n in STRIDES], 1))

    def forward(self, x):
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        coarse = self.pools(maps[-1])
        middle = self.up[0](functional.interpolate(coarse, scale_factor=2), maps[-2])
        fine = self.up[1](functional.interpolate(middle, scale_factor=2), maps[-3])
        middle = self.down[0](self.shrink[0](fine), middle)
        coarse = self.down[1](self.shrink[1](middle), coarse)
        edges, scores = (
            torch.cat([each(z).flatten(2) for each, z in zip(heads, (fine, middle, coarse), strict=True)], 2)
            for heads in (self.edges, self.scores)
        )
        # The distance to each edge of a box is the mean of a distribution over bins.
        chances = edges.reshape(edges.shape[0], 4, BINS, -1).transpose(1, 2).softmax(1)
        before, after = self.expectation(chances)[:, 0].split(2, 1)
        low, high = self.centres - before, self.centres + after
        return torch.cat([torch.cat([(low + high) / 2, high - low], 1) * self.strides, scores.sigmoid()], 1)
