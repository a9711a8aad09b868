# UFO-Net with the paper's hyperparameters, on the HDF5 distribution. The other classification configs extend this.
_base_ = ["../_base_/default_runtime.py"]
custom_imports = dict(imports=["retrofpn_plugin"])

batch_size = 32
batch_size_val = 32
epoch = 300
optimizer = dict(type="SGD", lr=0.01, momentum=0.9, weight_decay=0.0001)
scheduler = dict(type="CosineAnnealingLR")
model = dict(
    type="UFONetClassifier",
    num_classes=40,
    # PCT distributes its label smoothing of 0.2 over the incorrect classes only; torch uses all classes.
    criteria=[dict(type="CrossEntropyLoss", label_smoothing=0.2 * 40 / 39)],
)
# The final validation scores the last checkpoint without voting, and the test scores it with voting.
hooks = [
    dict(type="CheckpointLoader"),
    dict(type="ModelHook"),
    dict(type="IterationTimer", warmup_iter=2),
    dict(type="InformationWriter"),
    dict(type="ClsEvaluator"),
    dict(type="CheckpointSaver", save_freq=None),
    dict(type="PreciseEvaluator", test_last=True),
]
test = dict(type="ClsVotingTester", num_repeat=1)  # with more repeats, the host reports the maximum

names = """
airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk door dresser flower_pot
glass_box guitar keyboard lamp laptop mantel monitor night_stand person piano plant radio range_hood sink
sofa stairs stool table tent toilet tv_stand vase wardrobe xbox
""".split()  # noqa: SIM905
source = dict(type="ModelNetH5Dataset", data_root="data/modelnet40_ply_hdf5_2048", class_names=names)
start = [dict(type="FirstPoints", count=1024), dict(type="NormalizeCoord")]
stretch = dict(type="RandomScale", scale=[2 / 3, 3 / 2], anisotropic=True)
collect = dict(type="Collect", keys=("coord", "category"), feat_keys=("coord",))
data = dict(
    num_classes=40,
    ignore_index=-1,
    names=names,
    train=dict(
        source,
        split="train",
        transform=[
            *start,
            dict(type="ShufflePoint"),
            dict(type="OverwriteDropout", max_ratio=0.875),
            stretch,
            dict(type="RandomShift", shift=((-0.2, 0.2),) * 3),
            dict(type="ToTensor"),
            collect,
        ],
    ),
    val=dict(source, split="test", transform=[*start, dict(type="ToTensor"), collect]),
    test=dict(
        source,
        split="test",
        transform=start,
        test_mode=True,
        test_cfg=dict(
            aug_transform=[[dict(stretch, scale=[1, 1])]] + [[dict(stretch, scale=[0.85, 1.15])]] * 9,
            post_transform=[dict(type="ToTensor"), dict(collect, keys=("coord",))],
        ),
    ),
)
del names, source, start, stretch, collect
