# The stock widths with two blocks per stage: the size of the paper's MinkowskiNet on this data set.
_base_ = ["./semseg-spunet-v1m1-0-base.py"]
model = dict(backbone=dict(layers=(2,) * 8))
