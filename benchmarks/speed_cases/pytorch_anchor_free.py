"""The network and the loss of chainer_det's `finetune`, in PyTorch.

It chooses its targets on the device, for all images at once, so each must have as many boxes.
"""

import math
from typing import Any

import torch
import torchvision
from torch import nn
from torch.nn import functional as F

STRIDES = (8, 16, 32)
CHANNELS = 96
N_CANDIDATES, N_LEARNING, CENTRE_RADIUS = 13, 10, 3
MAX_LOG_SCALE = math.log(1000 / 16)


def convolution(n_in: int, ksize: int) -> nn.Module:
    return nn.Conv2d(n_in, CHANNELS, ksize, padding=ksize // 2, bias=False)


def normalised(conv: nn.Module) -> nn.Module:
    return nn.Sequential(conv, nn.BatchNorm2d(CHANNELS))


def branch(output: nn.Module) -> nn.ModuleList:
    """One tower a level. They share the filters, and each has its own batch norms."""
    first, second = convolution(CHANNELS, 3), convolution(CHANNELS, 3)
    return nn.ModuleList(
        nn.Sequential(normalised(first), nn.ReLU(True), normalised(second), nn.ReLU(True), output)
        for _ in STRIDES
    )


class AnchorFree(nn.Module):
    def __init__(self, n_classes: int, layout: Any) -> None:
        super().__init__()
        net = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)
        frozen = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1)
        self.frozen, self.layout = frozen.requires_grad_(False), layout
        self.stages = nn.ModuleList([net.layer2, net.layer3, net.layer4])
        self.inner = nn.ModuleList(normalised(convolution(n, 1)) for n in (128, 256, 512))
        self.outer = nn.ModuleList(normalised(convolution(CHANNELS, 3)) for _ in STRIDES)
        classes = nn.Conv2d(CHANNELS, n_classes, 1)
        nn.init.constant_(classes.bias, math.log(0.01 / 0.99))
        self.classes, self.boxes = branch(classes), branch(nn.Conv2d(CHANNELS, 4, 1))

    def forward(self, imgs: list[Any], targets: list[dict[str, Any]]) -> dict[str, Any]:
        x = torch.stack(imgs).contiguous(memory_format=self.layout)
        maps = [self.frozen(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        merged: list[Any] = []
        for level in (2, 1, 0):
            h = self.inner[level](maps[level + 1])
            h = h + F.interpolate(merged[0], scale_factor=2) if merged else h
            merged.insert(0, self.outer[level](h.relu()).relu())
        logits, distances = (
            torch.cat([tower(h).flatten(2).transpose(1, 2) for tower, h in zip(towers, merged)], 1)
            for towers in (self.classes, self.boxes)
        )
        centres, strides = cells(x)
        extents = 2 * strides[:, None] * distances.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp()
        predicted = torch.cat([centres - extents[..., :2], centres + extents[..., 2:]], 2)
        bbox = torch.stack([target["boxes"] for target in targets])
        label = torch.stack([target["labels"] for target in targets]) - 1
        return losses(centres, strides, predicted, logits, bbox, label)


def cells(x: Any) -> tuple[Any, Any]:
    """Returns the centre (x, y) and the stride of every cell."""
    grids = [
        torch.cartesian_prod(*(torch.arange(s / 2, n, s, device=x.device) for n in x.shape[2:]))
        for s in STRIDES
    ]
    strides = [torch.full_like(grid[:, 0], s) for grid, s in zip(grids, STRIDES)]
    return torch.cat(grids).flip(1), torch.cat(strides)


def losses(
    centres: Any, strides: Any, predicted: Any, logits: Any, bbox: Any, label: Any
) -> dict[str, Any]:
    box, quality, weight = assign(centres, strides, predicted, logits.sigmoid(), bbox, label)
    wanted, classes = bbox.gather(1, box[..., None].expand(-1, -1, 4)), label.gather(1, box)
    target = torch.zeros_like(logits).scatter(2, classes[..., None], quality[..., None])
    entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    choice = F.cross_entropy(logits.transpose(1, 2), classes, reduction="none")
    common, union, hull = overlaps(predicted, wanted)
    errors = 2 * (2 - common / union - union / hull) + 0.3 * choice
    return {
        "score": (entropy * (logits.sigmoid() - target) ** 2).sum() / quality.sum().clamp(1),
        "box_and_choice": (errors * weight).sum() / weight.sum().clamp(1),
    }


def overlaps(a: Any, b: Any) -> tuple[Any, Any, Any]:
    """Returns the areas of the intersection, the union and the hull."""
    first, second = a[..., 2:] - a[..., :2], b[..., 2:] - b[..., :2]
    inner = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])

    def area(extent: Any) -> Any:
        return extent[..., 0] * extent[..., 1]

    common = area(inner.relu())
    return common, area(first) + area(second) - common, area(first + second - inner)


@torch.no_grad()
def assign(
    centres: Any, strides: Any, predicted: Any, scores: Any, bbox: Any, label: Any
) -> tuple[Any, Any, Any]:
    """Returns each cell's box, quality and weight. Arrays in here are (images, boxes, cells)."""
    bbox = bbox[:, :, None]
    gap = (centres - (bbox[..., :2] + bbox[..., 2:]) / 2).abs()
    half = ((bbox[..., 2:] - bbox[..., :2]) / 2).clamp(STRIDES[0] / 2)
    near = ((gap <= half) & (gap <= (CENTRE_RADIUS + 2) * strides[:, None])).all(3)
    common, union, _ = overlaps(predicted[:, None], bbox)
    iou = (common / union).clamp(1e-7, 1)
    score = scores.transpose(1, 2).gather(1, label[..., None].expand_as(iou)).clamp(1e-7, 1 - 1e-7)
    entropy = F.binary_cross_entropy(score, iou, reduction="none")
    distance = gap.norm(dim=3) / strides
    cost = entropy * (iou - score) ** 2 - 3 * iou.log() + 10 ** (distance - CENTRE_RADIUS)

    quota = (iou * near).topk(N_CANDIDATES).values.sum(2, keepdim=True).long().clamp(1)
    cheapest, cell = cost.where(near, math.inf).topk(N_CANDIDATES, largest=False)
    rank = torch.arange(N_CANDIDATES, device=cost.device)
    bids = (cheapest + 1e4 * (rank >= quota)).where(rank < quota.clamp(N_LEARNING), math.inf)
    bid, box = torch.full_like(cost, math.inf).scatter(2, cell, bids).min(1)
    learns = bid.isfinite().float()
    n_cells = torch.zeros_like(label, dtype=learns.dtype).scatter_add(1, box, learns)
    quality = iou.gather(1, box[:, None])[:, 0] * (bid < 1e4)
    return box, quality, learns * n_cells.gather(1, box).clamp(1) ** -0.5
