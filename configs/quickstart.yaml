# A small SSD, trained from scratch on generated shapes. Needs no download.
#   chainer-det train quickstart
stop: [1500, iteration]

model: {type: SSD, backbone: {type: Tiny}, insize: 128, extra_channels: 128}

data:
  train: {type: Shapes, split: train, length: 6000}
  valid: {type: Shapes, split: valid, length: 200}
  batch_size: 12
  workers: 1
  augment:
    - {type: RandomFlip}

optimizer: {type: Adam, lr: 3e-3}

extensions:
  warmup: {type: Warmup, length: [50, iteration], start_factor: 0.1}
  lr_decay: {type: CosineAnnealing}
  validation: {type: DetectionVOCEvaluator, trigger: [500, iteration]}
  log: {type: LogReport, trigger: [50, iteration]}
  print: {type: PrintReport, entries: [iteration, lr, main/loss, time/images_per_sec, validation/main/map]}
  progress: {type: ProgressBar}
  plot: {type: PlotReport, y_keys: [main/loss], filename: loss.png}
  pictures: {type: DetectionPictures}
  snapshot: {type: snapshot, trigger: [250, iteration], keep: 3}
