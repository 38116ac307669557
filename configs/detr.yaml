# Finds COCO's 80 classes without any training: chainer-det predict detr photos/ --out found
model:
  type: DETR
  backbone: {type: ResNet50}
  pretrained: coco
threshold: 0.9
