# `finetune` for a GPU or a night on a CPU: a ResNet-50 trained on COCO's boxes, and a wider head.
# It has no data of its own: extend it.
extends: finetune

model:
  backbone: {type: ResNet50, frozen_bn: true, frozen_stages: 2, rescale_filters: true}
  pretrained: coco
  channels: 128
