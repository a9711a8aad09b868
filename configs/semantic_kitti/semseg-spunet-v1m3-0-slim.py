_base_ = ["./semseg-spunet-v1m1-0-slim.py"]

model = dict(
    backbone=dict(
        type="SpUNet-v1m3", conditions=("SemanticKITTI",), zero_init=False, norm_adaptive=False, norm_affine=True
    ),
)

# The base config's transform lists, with the `condition` that this backbone reads.
voxels = dict(type="GridSample", grid_size=0.2, return_grid_coord=True)
features = dict(type="DerivedFeatures", keys=("height", "range", "constant"))
finish = [dict(type="Update", keys_dict=dict(condition="SemanticKITTI")), dict(type="ToTensor")]
collect = dict(type="Collect", feat_keys=("height", "strength", "range", "constant"))
keys = ("coord", "grid_coord", "condition")
data = dict(
    train=dict(
        transform=[
            dict(type="RandomRotate", angle=[-1, 1], axis="z", center=[0, 0, 0], p=1),
            dict(type="RandomScale", scale=[0.9, 1.1]),
            dict(type="RandomFlip", p=0.5),
            voxels,
            features,
            dict(type="SphereCrop", point_max=6000, mode="random"),
            *finish,
            dict(collect, keys=(*keys, "segment")),
        ]
    ),
    val=dict(
        transform=[
            dict(type="Copy", keys_dict=dict(segment="origin_segment")),
            dict(voxels, return_inverse=True),
            features,
            *finish,
            dict(collect, keys=(*keys, "segment", "origin_segment", "inverse")),
        ]
    ),
    test=dict(test_cfg=dict(post_transform=[*finish, dict(collect, keys=(*keys, "index"))])),
)
del voxels, features, finish, collect, keys
