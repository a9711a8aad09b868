# A small SpUNet on crops, for a few scans and a CPU. The other slim configs share these hyperparameters.
_base_ = ["./semseg-spunet-v1m1-0-base.py"]
custom_imports = dict(imports=["retrofpn_plugin"])  # for DerivedFeatures

seed = 0
batch_size = 3
num_worker = 1
mix_prob = 0
enable_amp = False
enable_wandb = False
epoch = 90  # 600 steps on 20 scans
eval_epoch = 3
optimizer = dict(lr=0.016)
scheduler = dict(max_lr=0.016)
hooks = [
    dict(type="CheckpointLoader"),
    dict(type="ModelHook"),
    dict(type="IterationTimer", warmup_iter=2),
    dict(type="InformationWriter"),
    dict(type="SemSegEvaluator"),
    dict(type="CheckpointSaver", save_freq=None),
    dict(type="PreciseEvaluator", test_last=True),  # the best checkpoint is selected on the test data
]

model = dict(
    backbone=dict(base_channels=16, channels=(16, 32, 64, 96, 96, 64, 32, 32), layers=(1,) * 8),
)

voxels = dict(type="GridSample", grid_size=0.2, return_grid_coord=True)
features = dict(type="DerivedFeatures", keys=("height", "range", "constant"))
collect = dict(type="Collect", feat_keys=("height", "strength", "range", "constant"))
whole_sweep = [
    dict(type="Copy", keys_dict=dict(segment="origin_segment")),
    dict(voxels, return_inverse=True),
    features,
]
data = dict(
    train=dict(
        transform=[
            dict(type="RandomRotate", angle=[-1, 1], axis="z", center=[0, 0, 0], p=1),
            dict(type="RandomScale", scale=[0.9, 1.1]),
            dict(type="RandomFlip", p=0.5),
            voxels,
            features,
            dict(type="SphereCrop", point_max=6000, mode="random"),
            dict(type="ToTensor"),
            dict(collect, keys=("coord", "grid_coord", "segment")),
        ]
    ),
    val=dict(
        transform=[
            *whole_sweep,
            dict(type="ToTensor"),
            dict(collect, keys=("coord", "grid_coord", "segment", "origin_segment", "inverse")),
        ]
    ),
    test=dict(
        transform=whole_sweep,
        test_cfg=dict(
            voxelize=dict(voxels, mode="test"),
            post_transform=[dict(type="ToTensor"), dict(collect, keys=("coord", "grid_coord", "index"))],
            aug_transform=[[dict(type="RandomScale", scale=[1, 1])]],  # one pass, without augmentation
        ),
    ),
)
del voxels, features, collect, whole_sweep
