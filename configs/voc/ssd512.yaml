# ChainerCV's SSD512 recipe. Run from the folder that holds VOCdevkit:
#   mpiexec -n 4 chainer-det train voc/ssd512
extends: ssd300.yaml

model: {type: SSD512, pretrained: imagenet}
data: {batch_size: 24}
