# Written by `retrofpn prepare`: a small SpUNet that trains in minutes on a CPU. Edit it freely.
# With a GPU, increase epoch, batch_size, point_max and channels. It extends no stock config.
custom_imports = dict(imports=["retrofpn_plugin"])

# `retrofpn predict` reads this from a run's saved config.
prepared = dict(
    format_version=2,
    class_codes=[2, 5, 6, 20, 21],
    conventions={'version': 2, 'strength_range': (0.0, 4048.17), 'has_noise_class': False},
)

epoch = 300  # a multiple of eval_epoch
eval_epoch = 3
batch_size = 3
num_worker = 1
optimizer = dict(type="AdamW", lr=0.004, weight_decay=0.005)
scheduler = dict(
    type="OneCycleLR",
    max_lr=0.004,
    pct_start=0.04,
    div_factor=10.0,
    final_div_factor=100.0,
)
model = dict(
    type="DefaultSegmentor",
    backbone=dict(
        type="SpUNet-v1m1",
        in_channels=6,
        num_classes=5,
        base_channels=16,
        channels=(16, 32, 64, 96, 96, 64, 32, 32),
        layers=(1, 1, 1, 1, 1, 1, 1, 1),
    ),
    criteria=[dict(type="CrossEntropyLoss", weight=[0.462, 0.632, 1.27, 1.459, 1.178], ignore_index=-1)],
)

grid_size = 0.8  # voxel size in metres
grid_sample = dict(type="GridSample", grid_size=grid_size, return_grid_coord=True)
feature_transforms = [
    dict(type="DerivedFeatures", keys=("relief", "constant"), grid_size=grid_size),
    dict(type="NormalizeColor"),
]
align_grid = dict(type="AlignGrid", grid_size=grid_size)
collect = dict(type="Collect", feat_keys=['relief', 'strength', 'color', 'constant'])
evaluation_transforms = [
    dict(type="Copy", keys_dict=dict(segment="origin_segment")),
    dict(type="FirstInCell", grid_size=grid_size),
    *feature_transforms,
]
dataset = dict(type="DefaultDataset", data_root="{{ fileDirname }}")
data = dict(
    num_classes=5,
    ignore_index=-1,
    names=['ground', 'high vegetation', 'building', 'ignored ground', 'snow'],
    train=dict(
        dataset,
        split="train",
        transform=[
            dict(type="RandomRotate", angle=[-1, 1], axis="z", p=1),
            dict(type="RandomScale", scale=[0.9, 1.1]),
            dict(type="RandomFlip", p=0.5),
            grid_sample,
            *feature_transforms,
            dict(type="SphereCrop", point_max=6000),
            dict(align_grid, random_offset=True),
            dict(type="ToTensor"),
            dict(collect, keys=("coord", "grid_coord", "segment")),
        ],
    ),
    val=dict(
        dataset,
        split="val",
        transform=[
            *evaluation_transforms,
            align_grid,
            dict(type="ToTensor"),
            dict(collect, keys=("coord", "grid_coord", "segment", "origin_segment", "inverse")),
        ],
    ),
    test=dict(
        dataset,
        split="val",
        transform=evaluation_transforms,
        test_mode=True,
        test_cfg=dict(
            voxelize=dict(grid_sample, mode="test"),
            crop=None,
            post_transform=[align_grid, dict(type="ToTensor"), dict(collect, keys=("coord", "grid_coord", "index"))],
            aug_transform=[[dict(type="RandomScale", scale=[1, 1])]],  # one pass, without augmentation
        ),
    ),
)
del grid_size, grid_sample, feature_transforms, align_grid, collect, evaluation_transforms, dataset

# Runtime settings.
hooks = [
    dict(type="CheckpointLoader"),
    dict(type="ModelHook"),
    dict(type="PeakMemoryLogger"),
    dict(type="IterationTimer", warmup_iter=2),
    dict(type="InformationWriter"),
    dict(type="SemSegEvaluator"),
    dict(type="CheckpointSaver"),
    dict(type="PreciseEvaluator", test_last=True),
]
train = dict(type="DefaultTrainer")
test = dict(type="SemSegTester", verbose=True)
save_path = "exp/default"
seed = mix_prob = 0
evaluate = True
gradient_accumulation_steps = 1
amp_dtype = "float16"
wandb_project = "pointcept"
weight = batch_size_val = batch_size_test = clip_grad = param_dicts = wandb_key = None
resume = test_only = sync_bn = enable_amp = enable_wandb = False
empty_cache = empty_cache_per_epoch = find_unused_parameters = False
