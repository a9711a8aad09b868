_base_ = ["./semseg-kpfcnn-0-rigid.py"]
model = dict(type="RegularisedSegmentor", backbone=dict(deformable_levels=2))
param_dicts = [dict(keyword="conv.shift", lr=0.0006)]  # kernel point offsets use 0.1 x the learning rate
