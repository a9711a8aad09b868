# The widths and depths of MinkUNet18A, on SpUNet.
_base_ = ["./semseg-spunet-v1m1-0-base.py"]
model = dict(backbone=dict(channels=(32, 64, 128, 256, 128, 128, 96, 96), layers=(2,) * 8))
