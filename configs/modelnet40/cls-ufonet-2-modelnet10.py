# The ten ModelNet10 classes of ModelNet40.
_base_ = ["./cls-ufonet-0-hdf5.py"]

model = dict(num_classes=10, criteria=[dict(type="CrossEntropyLoss", label_smoothing=0.2 * 10 / 9)])
names = "bathtub bed chair desk dresser monitor night_stand sofa table toilet".split()  # noqa: SIM905
source = dict(class_names=names)
data = dict(num_classes=10, names=names, train=source, val=source, test=source)
del names, source
