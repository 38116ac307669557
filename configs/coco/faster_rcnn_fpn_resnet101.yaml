# ChainerCV's Faster R-CNN FPN recipe on ResNet-101. Run from the folder that holds coco:
#   mpiexec -n 8 chainer-det train coco/faster_rcnn_fpn_resnet101
extends: faster_rcnn_fpn_resnet50.yaml

model: {type: FasterRCNNFPNResNet101, pretrained: imagenet}
