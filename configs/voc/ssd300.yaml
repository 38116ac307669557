# ChainerCV's SSD300 recipe. Run from the folder that holds VOCdevkit:
#   mpiexec -n 4 chainer-det train voc/ssd300
stop: [120000, iteration]

model: {type: SSD300, pretrained: imagenet}

data:
  train:
    - {type: VOC, root: VOCdevkit/VOC2007, split: trainval}
    - {type: VOC, root: VOCdevkit/VOC2012, split: trainval}
  valid: {type: VOC, root: VOCdevkit/VOC2007, split: test}
  batch_size: 32
  workers: 2
  augment:
    - {type: RandomDistort}
    - {type: RandomExpand, max_ratio: 4}
    - {type: RandomIoUCrop}
    - {type: RandomFlip}

optimizer: {type: MomentumSGD, lr: 1e-3, momentum: 0.9}
parameters:
  decay: {match: "*", hooks: [{type: WeightDecay, rate: 5e-4}]}
  biases: {match: "*/b", hooks: [{type: GradientScaling, rate: 2}]}

extensions:
  lr_drop:
    type: ExponentialShift
    attr: lr
    rate: 0.1
    trigger: &milestones {type: ManualScheduleTrigger, points: [80000, 100000], unit: iteration}
  validation: {type: DetectionVOCEvaluator, use_07_metric: true, trigger: *milestones}
  log: {type: LogReport, trigger: [10, iteration]}
  print: {type: PrintReport, entries: [iteration, lr, main/loss, main/loss/loc, main/loss/conf, validation/main/map]}
  progress: {type: ProgressBar}
  snapshot: {type: snapshot, trigger: [10000, iteration], keep: 3}
