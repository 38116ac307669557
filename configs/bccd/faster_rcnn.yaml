# Blood cells. Run from the folder that holds the data:
#   git clone https://github.com/Shenggan/BCCD_Dataset
#   chainer-det train bccd/faster_rcnn
extends: faster_rcnn_resnet18

data:
  train: {type: VOC, root: BCCD_Dataset/BCCD, split: trainval}
  valid: {type: VOC, root: BCCD_Dataset/BCCD, split: test}
