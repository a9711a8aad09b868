_base_ = ["./semseg-spunet-v1m1-0-slim.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="OACNNs",
        in_channels=4,
        num_classes=19,
        embed_channels=16,
        enc_channels=(16, 32, 64, 96),
        enc_depth=(1, 1, 1, 1),
        dec_channels=(32, 32, 64, 96),
        point_grid_size=((4, 8), (4, 8), (2, 4), (2, 4)),
    ),
)
