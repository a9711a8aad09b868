# The stock SpUNet classifier with UFO-Net's input points and short schedule, and epochs for equal training time.
_base_ = ["./cls-ufonet-3-modelnet10-short.py"]

epoch = 12
model = dict(
    _delete_=True,
    type="DefaultClassifier",
    num_classes=10,
    backbone_embed_dim=256,
    backbone=dict(type="SpUNet-v1m1", in_channels=3, num_classes=0, enc_mode=True),
    criteria=[dict(type="CrossEntropyLoss", label_smoothing=0.2 * 10 / 9)],
)

start = [dict(type="FirstPoints", count=1024), dict(type="NormalizeCoord")]
# The voxel size is about the spacing of 1,024 points. At the stock 0.01, few voxels have a neighbour,
# and a step takes 7 times as long.
voxels = [dict(type="GridSample", grid_size=0.05, return_grid_coord=True), dict(type="ToTensor")]
collect = dict(type="Collect", keys=("coord", "grid_coord", "category"), feat_keys=("coord",))
data = dict(
    train=dict(transform=[*start, dict(type="RandomScale", scale=[0.85, 1.15], anisotropic=True), *voxels, collect]),
    val=dict(transform=[*start, *voxels, collect]),
    test=dict(test_cfg=dict(post_transform=[*voxels, dict(collect, keys=("coord", "grid_coord"))])),
)
del start, voxels, collect
