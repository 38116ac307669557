"""Classifies whole images, on the same backbones as the detectors."""

from chainer_det.config.components import Entry
from chainer_det.models.classifier.export import onnx_graph
from chainer_det.models.classifier.network import Classifier
from chainer_det.models.classifier.train_chain import ClassifierTrainChain
from chainer_det.models.family import Family
from chainer_det.models.ssd.auto import n_epochs
from chainer_det.tasks.image_labels import ImageLabels

FAMILY = Family(
    name="classifier",
    tasks=(ImageLabels,),
    models={"Classifier": Entry(Classifier)},
    train_chains={"ClassifierTrainChain": Entry(ClassifierTrainChain)},
    default_chains={Classifier: ClassifierTrainChain},
    n_epochs=n_epochs,
    onnx_graph=onnx_graph,
    smallest_model="{type: Classifier, backbone: {type: Tiny, width: 4}, insize: 64, "
    "multi_label: true}",
)
