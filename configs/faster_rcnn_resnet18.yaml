# Faster R-CNN with a light feature pyramid on an ImageNet ResNet-18.
# It has no data of its own: extend it.
#   extends: faster_rcnn_resnet18
#   data:
#     train: {type: VOC, root: BCCD, split: train}
#     valid: {type: VOC, root: BCCD, split: val}
extends: ssd_resnet18
stop: [8, epoch]

model:
  type: FasterRCNN
  backbone: {type: ResNet18, frozen_bn: true}
  pretrained: imagenet
  min_size: 384
  max_size: 640
  min_stride: 8
  channels: 128
  hidden: 512
  n_proposals: 300
train_chain: {type: FPNTrainChain, n_rois: 128}

data:
  batch_size: 4

optimizer: {lr: 5e-4}
