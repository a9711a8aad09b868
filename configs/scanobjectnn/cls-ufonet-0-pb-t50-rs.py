# UFO-Net reads no normals, but the host's data set fails with if_normal=False.
_base_ = ["../modelnet40/cls-ufonet-0-hdf5.py"]

model = dict(num_classes=15, criteria=[dict(type="CrossEntropyLoss", label_smoothing=0.2 * 15 / 14)])
names = "bag bin box cabinet chair desk display door shelf table bed pillow sink sofa toilet".split()  # noqa: SIM905
source = dict(type="ScanObjectNNHardestDataset", data_root="data/scanobjectnn/main_split", class_names=names)
data = dict(num_classes=15, names=names, train=source, val=source, test=source)
del names, source
