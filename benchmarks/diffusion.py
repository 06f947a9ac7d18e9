"""A latent diffusion UNet with Stable Diffusion's widths and blocks, and the depth of its smallest distilled form."""

import math

import torch
from torch import nn
from torch.nn import functional

HEADS, CONTEXT = 8, 768


def normed_conv(before: int, after: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1))


class Attention(nn.Module):
    def __init__(self, width, other):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, width)
        self.q, self.k, self.v = (nn.Linear(each, width, bias=False) for each in (width, other, other))

    def forward(self, x, context=None):
        normed = self.norm(x)
        context = normed if context is None else context
        projected = self.q(normed), self.k(context), self.v(context)
        q, k, v = (z.reshape(*z.shape[:2], HEADS, -1).transpose(1, 2) for z in projected)
        return x + self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    """Attention among the pixels, attention to the text, and a gated feed-forward layer."""

    def __init__(self, width):
        super().__init__()
        self.enter = nn.Sequential(nn.GroupNorm(32, width, 1e-6), nn.Conv2d(width, width, 1))
        self.own, self.cross = Attention(width, width), Attention(width, CONTEXT)
        self.widen = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8 * width))
        self.narrow, self.leave = nn.Linear(4 * width, width), nn.Conv2d(width, width, 1)

    def forward(self, x, context):
        tokens = self.cross(self.own(self.enter(x).flatten(2).transpose(1, 2)), context)
        value, gate = self.widen(tokens).chunk(2, -1)
        tokens = tokens + self.narrow(value * functional.gelu(gate))
        return x + self.leave(tokens.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, before, after, embedding):
        super().__init__()
        self.first, self.second = normed_conv(before, after), normed_conv(after, after)
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(embedding, after))
        self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)
        self.transformer = Transformer(after)

    def forward(self, x, time, context):
        x = self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])
        return self.transformer(x, context)


class Denoiser(nn.Module):
    """Each level has one block on the way down and two on the way up."""

    def __init__(self, widths=(320, 640, 1280)):
        super().__init__()
        first, embedding = widths[0], 4 * widths[0]
        self.register_buffer("frequencies", torch.exp(-math.log(1e4) * torch.arange(first // 2) / (first // 2)))
        self.time = nn.Sequential(nn.Linear(first, embedding), nn.SiLU(), nn.Linear(embedding, embedding))
        self.stem, self.head = nn.Conv2d(4, first, 3, padding=1), normed_conv(first, 4)
        levels = list(zip((first, *widths), widths, strict=False))
        self.down = nn.ModuleList(Block(before, width, embedding) for before, width in levels)
        self.shrink = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for width in widths[:-1])
        self.up = nn.ModuleList(
            nn.ModuleList([Block(below + width, width, embedding), Block(width + before, width, embedding)])
            for (before, width), below in zip(levels, (*widths[1:], widths[-1]), strict=True)
        )
        self.grow = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for width in widths[1:])

    def forward(self, x, timestep, context):
        angles = timestep[:, None].float() * self.frequencies
        time, skips = self.time(torch.cat([angles.cos(), angles.sin()], 1)), []
        for enter, block in zip((self.stem, *self.shrink), self.down, strict=True):
            skips.append(x := enter(x))
            skips.append(x := block(x, time, context))
        for level in reversed(range(len(self.up))):
            for block in self.up[level]:
                x = block(torch.cat([x, skips.pop()], 1), time, context)
            if level:
                x = self.grow[level - 1](functional.interpolate(x, scale_factor=2))
        return self.head(x)
