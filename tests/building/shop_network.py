"""A shop's own networks. The tests copy this file into a folder that is not on Python's path."""

import torch
from torch import nn

from metafit.models.generator import ResidualGenerator
from metafit.models.lite import PfafnLite
from metafit.models.pfafn import Pfafn

WIDTHS = (8, 16, 16, 24, 24), (16, 16, 8, 8, 8), (8, 16, 16, 24, 24)


class Tinted(PfafnLite):
    """With an extra parameter and layer, a setting that no tensor shows, and another `forward`."""

    def __init__(self, *widths, strength=0.1):
        super().__init__(*widths)
        self.strength = strength
        self.tint = nn.Parameter(torch.tensor([0.5, -0.5, 0.2]))
        self.retouch = nn.Sequential(nn.Conv2d(6, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 3, 1))
        self.register_buffer("order", torch.tensor([2, 0, 1]))
        self.register_buffer("half_of", torch.tensor(0.5), persistent=False)

    def forward(self, person, garment, mask):
        made = super().forward(person, garment, mask)
        change = self.retouch(torch.cat([made["tryon"], person], 1)) * self.half_of
        change = change + self.tint[self.order].view(3, 1, 1)
        aids = {"coarse": made["tryon"], "field": made["flow"], "given": mask}  # for its losses
        return aids | made | {"tryon": made["tryon"] + self.strength * change}


class Gained(Pfafn):
    def __init__(self, gain=1.0, **widths):
        super().__init__(**widths)
        self.gain = nn.Parameter(torch.tensor(gain))


class Repainted(Pfafn):
    """With another generator, and one layer of another shape."""

    def __init__(self, **widths):
        super().__init__(**widths)
        self.generator = nn.Conv2d(7, 4, 1)
        self.flow[0].match.offset = nn.Conv2d(8, 2, 1)


class Siamese(PfafnLite):
    def __init__(self):
        super().__init__(*WIDTHS)
        self.garment_encoder = self.person_encoder
        self.corners = "unaligned"


class Configured(Pfafn):
    def __init__(self, config):
        super().__init__(config.widths, 8, (8, 8, 8), ResidualGenerator(config.widths))


class Bare(PfafnLite):
    def forward(self, person, garment, mask):
        return super().forward(person, garment, mask)["tryon"]


class Branching(PfafnLite):
    def forward(self, person, garment, mask):
        return {"tryon": garment if mask.any() else person}
