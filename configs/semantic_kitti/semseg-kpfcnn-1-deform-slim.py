_base_ = ["./semseg-kpfcnn-0-slim.py"]
model = dict(type="RegularisedSegmentor", backbone=dict(deformable_levels=2))
