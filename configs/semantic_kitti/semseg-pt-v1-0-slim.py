_base_ = ["./semseg-spunet-v1m1-0-slim.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="PointTransformer-Seg26",
        in_channels=4,
        num_classes=19,
    ),
)
