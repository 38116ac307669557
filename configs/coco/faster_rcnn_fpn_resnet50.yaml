# ChainerCV's Faster R-CNN FPN recipe. Run from the folder that holds coco:
#   mpiexec -n 8 chainer-det train coco/faster_rcnn_fpn_resnet50
# With another data.batch_size, add reference_batch_size=16 to rescale lr, stop and milestones.
stop: [90000, iteration]

model: {type: FasterRCNNFPNResNet50, pretrained: imagenet}

data:
  train: {type: COCO, annotations: coco/annotations/instances_train2017.json, images: coco/train2017}
  valid: {type: COCO, annotations: coco/annotations/instances_val2017.json, images: coco/val2017}
  batch_size: 16
  workers: 2
  augment:
    - {type: RandomFlip}

optimizer: {type: MomentumSGD, lr: 0.02, momentum: 0.9}
parameters:
  decay: {match: "*", hooks: [{type: WeightDecay, rate: 1e-4}]}
  frozen: {match: [/extractor/base/conv1, /extractor/base/res2, "*/bn"], freeze: true}

extensions:
  warmup: {type: Warmup, length: [500, iteration], start_factor: 0.3333333333333333}
  lr_drop:
    type: ExponentialShift
    attr: lr
    rate: 0.1
    trigger: {type: ManualScheduleTrigger, points: [60000, 80000], unit: iteration}
  validation: {type: DetectionCOCOEvaluator, trigger: [1, run]}
  log: {type: LogReport, trigger: [10, iteration]}
  print: {type: PrintReport, entries: [iteration, lr, main/loss, validation/main/map]}
  progress: {type: ProgressBar}
  snapshot: {type: snapshot, trigger: [10000, iteration], keep: 3}
