# ChainerCV's Faster R-CNN recipe on VOC2007 and VOC2012. Run from the folder that holds VOCdevkit:
#   chainer-det train voc/faster_rcnn_vgg16_voc0712
extends: faster_rcnn_vgg16_voc07.yaml
stop: [110000, iteration]

data:
  train:
    - {type: VOC, root: VOCdevkit/VOC2007, split: trainval}
    - {type: VOC, root: VOCdevkit/VOC2012, split: trainval}

extensions:
  lr_drop: {trigger: {points: [80000]}}
  validation: {trigger: {points: [80000]}}
