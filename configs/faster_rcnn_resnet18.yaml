# Faster R-CNN with a light feature pyramid on an ImageNet ResNet-18.
# It has no data of its own: extend it.
#   extends: faster_rcnn_resnet18
#   data:
#     train: {type: VOC, root: BCCD, split: train}
#     valid: {type: VOC, root: BCCD, split: val}
extends: ssd_resnet18

model:
  type: FasterRCNN
  backbone: {type: ResNet18, frozen_bn: true, frozen_stages: 2, rescale_filters: true}
  pretrained: imagenet
  min_size: auto
  max_size: auto
  min_stride: auto
  anchor_size: auto
  channels: 128
  hidden: 512
  n_proposals: 300
train_chain: {type: FPNTrainChain, n_rois: 128}

optimizer: {lr: 3e-4}
