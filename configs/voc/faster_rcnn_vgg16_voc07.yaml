# ChainerCV's Faster R-CNN recipe on VOC2007. Run from the folder that holds VOCdevkit:
#   chainer-det train voc/faster_rcnn_vgg16_voc07
stop: [70000, iteration]

model: {type: FasterRCNNVGG16, pretrained: imagenet}

data:
  train: {type: VOC, root: VOCdevkit/VOC2007, split: trainval}
  valid: {type: VOC, root: VOCdevkit/VOC2007, split: test}
  batch_size: 1
  workers: 1
  augment:
    - {type: RandomFlip}

optimizer: {type: MomentumSGD, lr: 1e-3, momentum: 0.9}
parameters:
  decay: {match: "*", hooks: [{type: WeightDecay, rate: 5e-4}]}

extensions:
  lr_drop:
    type: ExponentialShift
    attr: lr
    rate: 0.1
    trigger: &milestones {type: ManualScheduleTrigger, points: [50000], unit: iteration}
  validation: {type: DetectionVOCEvaluator, use_07_metric: true, trigger: *milestones}
  log: {type: LogReport, trigger: [20, iteration]}
  print: {type: PrintReport, entries: [iteration, lr, main/loss, validation/main/map]}
  progress: {type: ProgressBar}
  snapshot: {type: snapshot, trigger: [10000, iteration], keep: 3}
