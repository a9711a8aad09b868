# With 5 cm voxels. A config cannot override one entry of an inherited list, so the lists are repeated in full.
_base_ = ["./semseg-spunet-v1m1-mink18a.py"]

voxels = dict(type="GridSample", grid_size=0.05, return_grid_coord=True)
finish = [dict(type="CenterShift", apply_z=False), dict(type="NormalizeColor"), dict(type="ToTensor")]
collect = dict(type="Collect", feat_keys=("color", "normal"))
data = dict(
    train=dict(
        transform=[
            dict(type="CenterShift"),
            dict(type="RandomDropout", dropout_ratio=0.2, dropout_application_ratio=0.2),
            dict(type="RandomRotate", axis="z", center=[0, 0, 0]),
            *(dict(type="RandomRotate", angle=[-1 / 64, 1 / 64], axis=axis) for axis in "xy"),
            dict(type="RandomScale", scale=[0.9, 1.1]),
            dict(type="RandomFlip"),
            dict(type="RandomJitter", sigma=0.005, clip=0.02),
            dict(type="ElasticDistortion", distortion_params=[[0.2, 0.4], [0.8, 1.6]]),
            dict(type="ChromaticAutoContrast", p=0.2),
            dict(type="ChromaticTranslation", p=0.95, ratio=0.05),
            dict(type="ChromaticJitter", p=0.95, std=0.05),
            voxels,
            dict(type="SphereCrop", point_max=100000),
            *finish,
            dict(collect, keys=("coord", "grid_coord", "segment")),
        ]
    ),
    val=dict(
        transform=[
            dict(type="CenterShift"),
            dict(type="Copy", keys_dict=dict(segment="origin_segment")),
            dict(voxels, return_inverse=True),
            *finish,
            dict(collect, keys=("coord", "grid_coord", "segment", "origin_segment", "inverse")),
        ]
    ),
    test=dict(test_cfg=dict(voxelize=dict(grid_size=0.05))),
)
del voxels, finish, collect
