from tests.support import logged, train, write

# The five kinds of shape count as one class. Telling them apart takes several times as long.
CONFIG = """\
stop: [120, iteration]
device: cpu
model: {type: AnchorFree, backbone: {type: Tiny, width: 8}, insize: 64, channels: 16, depth: 1,
        refine: true}
data:
  train: {type: Shapes, length: 960, size: 64}
  valid: {type: Shapes, split: valid, length: 48, size: 64}
  rename: {circle: shape, square: shape, triangle: shape, star: shape, cross: shape}
  workers: 0
optimizer: {type: Muon, lr: 0.01, matrix_scale: 1}
extensions:
  decay: {type: CosineAnnealing}
  validation: {type: DetectionVOCEvaluator, trigger: [1, run]}
"""


def test_it_learns_to_find_shapes_in_images_that_it_has_not_seen():
    train("run", config=write("exp.yaml", CONFIG))
    (score,) = logged("run", "validation/main/map")
    assert score > 0.5
