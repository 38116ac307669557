"""torchvision, on the same networks. Runs in the peers' environment."""

from typing import Any

import torch
import torchvision
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from speed_cases import common
from speed_cases.common import Result
from speed_cases.pytorch_anchor_free import AnchorFree
from speed_cases.pytorch_yolo import YOLOv3

N_OUTPUTS = common.N_CLASSES + 1


class ResNet18Maps(nn.Module):
    """The layers of chainer_det's `ssd_resnet18`."""

    out_channels = [128] * 6

    def __init__(self) -> None:
        super().__init__()
        net = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)
        frozen = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1)
        self.frozen = frozen.requires_grad_(False)
        self.stages = nn.ModuleList([net.layer2, net.layer3, net.layer4])
        self.pyramid = torchvision.ops.FeaturePyramidNetwork([128, 256, 512], 128)
        self.extra = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(128, 64, 1), nn.ReLU(True), nn.Conv2d(64, 128, 3, 2, 1), nn.ReLU(True)
            )
            for _ in range(3)
        )

    def forward(self, x: Any) -> dict[str, Any]:
        x = self.frozen(x)
        maps: dict[str, Any] = {}
        for stage in self.stages:
            x = maps[str(len(maps))] = stage(x)
        maps = {name: h.relu() for name, h in self.pyramid(maps).items()}
        for layer in self.extra:
            maps[str(len(maps))] = layer(maps[str(len(maps) - 1)])
        return maps


class RoIMaxPool(torchvision.ops.MultiScaleRoIAlign):
    def forward(self, maps: dict[str, Any], boxes: list[Any], sizes: Any) -> Any:
        return torchvision.ops.roi_pool(maps["0"], boxes, (7, 7), 1 / 16)


def ssd300() -> Any:
    return detection.ssd300_vgg16(weights=None, weights_backbone=None, num_classes=N_OUTPUTS)


def inputs(n: int, height: int, width: int) -> tuple[list[Any], list[dict[str, Any]]]:
    made = common.examples(n, height, width)
    targets = [
        {"boxes": torch.tensor(bbox[:, [1, 0, 3, 2]]), "labels": torch.tensor(label + 1).long()}
        for _, bbox, label in made
    ]
    return [torch.tensor(pixels).permute(2, 0, 1) / 255 for pixels, _, _ in made], targets


def step(model: Any, layout: str, batch: Any, repeats: int, adam: bool = False) -> Result:
    model = model.to(common.DEVICE, memory_format=getattr(torch, layout)).train()
    params = [p for p in model.parameters() if p.requires_grad]
    if adam:
        optimizer = torch.optim.Adam(params, common.LR, fused=True)
    else:
        optimizer = torch.optim.SGD(params, common.LR, 0.9, weight_decay=5e-4, fused=True)

    def update() -> None:
        optimizer.zero_grad()
        imgs = [img.to(common.DEVICE) for img in batch[0]]
        targets = [{k: v.to(common.DEVICE) for k, v in target.items()} for target in batch[1]]
        loss: Any = sum(model(imgs, targets).values())
        assert loss.isfinite()
        loss.backward()
        if adam:
            nn.utils.clip_grad_norm_(params, 35)
        optimizer.step()
        if common.ON_GPU:
            torch.cuda.synchronize()

    result = common.median_seconds(update, repeats, 3 if common.ON_GPU else 1)
    if common.ON_GPU:
        result["gpu_mb"] = torch.cuda.max_memory_reserved() / 2**20
    return result | {"parameters": sum(p.numel() for p in params)}


def ssd300_step(layout: str, batch_size: str = "4", repeats: str = "3") -> Result:
    return step(ssd300(), layout, inputs(int(batch_size), 300, 300), int(repeats))


def fpn_step(layout: str, batch_size: str, repeats: str, side: str) -> Result:
    norm, height = torchvision.ops.FrozenBatchNorm2d, int(side)
    trunk = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet50", weights=None, norm_layer=norm, trainable_layers=3
    )
    for name, buffer in trunk.named_buffers():
        buffer *= 0.1 if name.endswith("bn3.weight") else 1  # Keeps random weights finite.
    model = detection.FasterRCNN(trunk, N_OUTPUTS, min_size=height)
    return step(model, layout, inputs(int(batch_size), height, height * 4 // 3), int(repeats))


def faster_rcnn_step(layout: str) -> Result:
    trunk = torchvision.models.vgg16().features[:-1]
    trunk.out_channels = 512
    for layer in trunk:
        if isinstance(layer, nn.MaxPool2d):
            layer.ceil_mode = True
    model = detection.FasterRCNN(
        trunk,
        min_size=600,
        max_size=1000,
        rpn_anchor_generator=AnchorGenerator(((128, 256, 512),), ((0.5, 1, 2),)),
        rpn_pre_nms_top_n_train=12000,
        box_roi_pool=RoIMaxPool(["0"], 7, 2),
        box_head=TwoMLPHead(512 * 7 * 7, 4096),
        box_predictor=FastRCNNPredictor(4096, N_OUTPUTS),
        box_batch_size_per_image=128,
        size_divisible=1,
    )
    return step(model, layout, inputs(1, 600, 800), 3)


def ssd_resnet18_step(layout: str, repeats: str = "7") -> Result:
    anchors = DefaultBoxGenerator([[2]] * 6, scales=[0.075, 0.15, 0.3, 0.6, 1.05, 1.05, 1.05])
    model = detection.ssd.SSD(ResNet18Maps(), anchors, (320, 320), N_OUTPUTS)
    return step(model, layout, inputs(8, 320, 320), int(repeats), adam=True)


def yolov3_step(layout: str, batch_size: str = "4", repeats: str = "3") -> Result:
    model = YOLOv3(common.N_CLASSES, getattr(torch, layout))
    return step(model, layout, inputs(int(batch_size), 416, 416), int(repeats))


def finetune_step(
    layout: str, batch_size: str = "4", repeats: str = "9", side: str = "256", mode: str = "eager"
) -> Result:
    model = AnchorFree(common.N_CLASSES, getattr(torch, layout))
    if mode == "compiled":
        model.compile()
    batch = inputs(int(batch_size), int(side), int(side))
    return step(model, layout, batch, int(repeats), adam=True)


def ssd300_predict(layout: str) -> Result:
    model = ssd300().to(memory_format=getattr(torch, layout)).eval()
    imgs, _ = inputs(1, 300, 300)
    with torch.no_grad():
        for layer in model.head.classification_head.module_list:
            layer.weight *= 1e-3
    with torch.inference_mode():
        return common.median_seconds(lambda: model(imgs), 9)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(common.N_THREADS)
    steps = (ssd300_step, fpn_step, faster_rcnn_step, ssd_resnet18_step, yolov3_step)
    common.serve({case.__name__: case for case in (*steps, finetune_step, ssd300_predict)})
