# The recipe to start with: a few hundred to a few thousand images, on a CPU or a small GPU.
# It has no data of its own: extend it.
#   extends: finetune
#   data:
#     train: {type: VOC, root: BCCD, split: train}
#     valid: {type: VOC, root: BCCD, split: val}
# Each `auto` is fitted to the training data, printed, and saved with the run.
stop: auto
tiles: auto
threshold: best

model:
  type: AnchorFree
  backbone: {type: ResNet18, frozen_bn: true, frozen_stages: 2, rescale_filters: true}
  pretrained: imagenet
  insize: auto
  window: auto
  min_stride: auto
  max_detections: auto
  refine: auto
  one_class_per_box: auto

data:
  batch_size: 4
  workers: 1
  augment:
    - {type: RandomDistort, brightness_delta: 16, contrast_low: 0.8, contrast_high: 1.2,
       saturation_low: 0.7, saturation_high: 1.3, hue_delta: 3}
    - {type: ScaleJitter, min_scale: 0.67, max_scale: 1.5}
    - {type: RandomFlip}
    # For task=rotated_boxes: few datasets show each class at every angle.
    - {type: RandomRotate, max_degrees: 45, probability: 0.5, needs_corners: true}

optimizer: {type: Muon, lr: 8e-4}
parameters:
  backbone: {match: /backbone, lr_scale: 0.1}
  # It has most of the weights, and the least to learn from a few hundred images.
  last_stage: {match: /backbone/layer4, freeze: true, optional: true}
  # These start furthest from where they must end, and Adam moves every weight equally fast.
  outputs: {match: [/head/classes, /head/boxes, /head/*/bn, /pyramid/*/bn], lr_scale: 5}
  later_outputs:
    match: [/refiner/shifts, /refiner/*/bn, /shapes/codes, /shapes/heatmaps, /shapes/*/bn]
    lr_scale: 5
    optional: true
hooks:
  - {type: GradientClipping, threshold: 10}
updater: {type: StandardUpdater, moving_average: 0.998}

extensions:
  warmup: {type: Warmup, length: [0.05, run], start_factor: 0.01}
  lr_decay: {type: CosineAnnealing}
  validation: {type: DetectionCOCOEvaluator, trigger: auto}
  log: {type: LogReport, trigger: [20, iteration]}
  print:
    type: PrintReport
    entries: [iteration, epoch, lr, main/loss, time/images_per_sec, validation/main/ap50, validation/main/map]
  progress: {type: ProgressBar}
  plot: {type: PlotReport, y_keys: [main/loss], filename: loss.png}
  pictures: {type: DetectionPictures, score_thresh: 0.4}
  snapshot: {type: snapshot, trigger: [200, iteration], keep: 3}
