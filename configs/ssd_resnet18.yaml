# SSD on an ImageNet ResNet-18. It has no data of its own: extend it.
#   extends: ssd_resnet18
#   data:
#     train: {type: VOC, root: BCCD, split: train}
#     valid: {type: VOC, root: BCCD, split: val}
# Each `auto` is fitted to the training data, printed, and saved with the run.
stop: auto

model:
  type: SSD
  backbone: {type: ResNet18, frozen_bn: true, frozen_stages: 2, rescale_filters: true}
  pretrained: imagenet
  insize: auto
  min_stride: auto
  anchor_size: auto
  aspect_ratios: auto
  pyramid_channels: 128
  extra_channels: 128
  nms_thresh: 0.5
  vote_thresh: 0.6
train_chain: {type: SSDTrainChain, matching: adaptive, box_loss: giou, alpha: 4, random_interpolation: false}

data:
  batch_size: 4
  workers: 1
  augment:
    - {type: RandomDistort, brightness_delta: 16, contrast_low: 0.8, contrast_high: 1.2,
       saturation_low: 0.7, saturation_high: 1.3, hue_delta: 3}
    - {type: ScaleJitter, min_scale: 0.75, max_scale: 1.33, until: [0.5, run]}
    - {type: RandomFlip}

optimizer: {type: Adam, lr: 5e-4}
hooks:
  - {type: GradientClipping, threshold: 35}
updater: {type: StandardUpdater, moving_average: 0.998}

extensions:
  warmup: {type: Warmup, length: [0.05, run], start_factor: 0.01}
  lr_decay: {type: CosineAnnealing}
  validation: {type: DetectionVOCEvaluator, trigger: [0.2, run]}
  log: {type: LogReport, trigger: [20, iteration]}
  print: {type: PrintReport, entries: [iteration, epoch, lr, main/loss, time/images_per_sec, validation/main/map]}
  progress: {type: ProgressBar}
  plot: {type: PlotReport, y_keys: [main/loss], filename: loss.png}
  pictures: {type: DetectionPictures}
  snapshot: {type: snapshot, trigger: [200, iteration], keep: 3}
