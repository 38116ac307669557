# SSD on an ImageNet ResNet-18. It has no data of its own: extend it.
#   extends: ssd_resnet18
#   data:
#     train: {type: VOC, root: BCCD, split: train}
#     valid: {type: VOC, root: BCCD, split: val}
stop: [12, epoch]

model:
  type: SSD
  backbone: {type: ResNet18, frozen_bn: true}
  pretrained: imagenet
  insize: 300

data:
  batch_size: 8
  workers: 1
  augment:
    - {type: RandomFlip}

optimizer: {type: Adam, lr: 1e-3}
hooks:
  - {type: GradientClipping, threshold: 35}

extensions:
  warmup: {type: Warmup, length: [0.05, run], start_factor: 0.01}
  lr_decay: {type: CosineAnnealing}
  validation: {type: DetectionVOCEvaluator, trigger: [1, epoch]}
  log: {type: LogReport, trigger: [10, iteration]}
  print: {type: PrintReport, entries: [iteration, epoch, lr, main/loss, time/images_per_sec, validation/main/map]}
  progress: {type: ProgressBar}
  plot: {type: PlotReport, y_keys: [main/loss], filename: loss.png}
  pictures: {type: DetectionPictures}
  snapshot: {type: snapshot, trigger: [1, epoch], keep: 3}
