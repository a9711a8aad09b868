# For the output of `retrofpn convert`: the features that the authors' checkpoint was trained on,
# which are coord, normal, then colour in [-1, 1]. The stock order and range would give wrong labels.
_base_ = ["./semseg-pt-v2m2-0-base-retrofpn.py"]

voxels = dict(type="GridSample", grid_size=0.02)
finish = [dict(type="CenterShift", apply_z=False), dict(type="SignedColor"), dict(type="ToTensor")]
collect = dict(type="Collect", feat_keys=("coord", "normal", "color"))
data = dict(
    train=dict(
        transform=[
            dict(type="CenterShift"),
            dict(type="RandomRotate", axis="z", center=[0, 0, 0]),
            dict(type="RandomScale", scale=[0.9, 1.1]),
            dict(type="RandomFlip"),
            voxels,
            dict(type="SphereCrop", point_max=100000),
            *finish,
            dict(collect, keys=("coord", "segment")),
        ]
    ),
    val=dict(
        transform=[
            dict(type="CenterShift"),
            dict(type="Copy", keys_dict=dict(segment="origin_segment")),
            dict(voxels, return_inverse=True),
            *finish,
            dict(collect, keys=("coord", "segment", "origin_segment", "inverse")),
        ]
    ),
    test=dict(
        transform=[dict(type="CenterShift")],
        test_cfg=dict(post_transform=[*finish, dict(collect, keys=("coord", "index"))]),
    ),
)
del voxels, finish, collect
