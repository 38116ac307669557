# A detector that the package does not ship, on quickstart's data and schedule.
#   chainer-det train examples/centernet/config.yaml
extends: quickstart

model: {type: centernet.py:CenterNet, n_fg_class: $n_fg_class}
train_chain: {type: centernet.py:Loss, model: $model}

data:
  augment:
    - {type: RandomFlip}
    - {type: centernet.py:Targets, model: $model}

optimizer: {lr: 5e-3}
