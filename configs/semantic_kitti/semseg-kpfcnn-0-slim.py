_base_ = ["./semseg-spunet-v1m1-0-slim.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="KPFCNN",
        in_channels=4,
        num_classes=19,
        grid_size=0.2,
        channels=32,
        depths=(1, 1, 1, 1, 1),
        neighbours=16,
    ),
)
