_base_ = ["./semseg-spunet-v1m1-0-slim.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="PT-v2m2",
        in_channels=4,
        num_classes=19,
        patch_embed_channels=16,
        patch_embed_groups=2,
        enc_depths=(1, 1, 1, 1),
        enc_channels=(32, 48, 64, 96),
        enc_groups=(4, 6, 8, 12),
        enc_neighbours=(12, 12, 12, 12),
        dec_channels=(16, 32, 48, 64),
        dec_groups=(2, 4, 6, 8),
        dec_neighbours=(8, 12, 12, 12),
        grid_sizes=(0.5, 1.0, 2.0, 4.0),
    ),
)
