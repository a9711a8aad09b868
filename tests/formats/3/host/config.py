custom_imports = dict(imports=['retrofpn_plugin'])
prepared = dict(
    format_version=2,
    class_codes=[2, 5, 6, 20, 21],
    conventions=dict(
        version=2, strength_range=(0.0, 4048.17), has_noise_class=False))
epoch = 60
eval_epoch = 1
batch_size = 3
num_worker = 1
optimizer = dict(type='AdamW', lr=0.004, weight_decay=0.005)
scheduler = dict(
    type='OneCycleLR',
    max_lr=0.03,
    pct_start=0.04,
    div_factor=10.0,
    final_div_factor=100.0)
model = dict(
    type='DefaultSegmentor',
    backbone=dict(
        type='SpUNet-v1m1',
        in_channels=6,
        num_classes=5,
        base_channels=2,
        channels=(4, 4, 4, 4),
        layers=(1, 1, 1, 1)),
    criteria=[
        dict(
            type='CrossEntropyLoss',
            weight=[0.462, 0.632, 1.27, 1.459, 1.178],
            ignore_index=-1)
    ])
data = dict(
    num_classes=5,
    ignore_index=-1,
    names=['ground', 'high vegetation', 'building', 'ignored ground', 'snow'],
    train=dict(
        type='DefaultDataset',
        data_root='set',
        split='train',
        transform=[
            dict(type='RandomRotate', angle=[-1, 1], axis='z', p=1),
            dict(type='RandomScale', scale=[0.9, 1.1]),
            dict(type='RandomFlip', p=0.5),
            dict(type='GridSample', grid_size=0.8, return_grid_coord=True),
            dict(
                type='DerivedFeatures',
                keys=('relief', 'constant'),
                grid_size=0.8),
            dict(type='NormalizeColor'),
            dict(type='SphereCrop', point_max=6000),
            dict(type='AlignGrid', grid_size=0.8, random_offset=True),
            dict(type='ToTensor'),
            dict(
                type='Collect',
                feat_keys=['relief', 'strength', 'color', 'constant'],
                keys=('coord', 'grid_coord', 'segment'))
        ],
        loop=60),
    val=dict(
        type='DefaultDataset',
        data_root='set',
        split='val',
        transform=[
            dict(type='Copy', keys_dict=dict(segment='origin_segment')),
            dict(type='FirstInCell', grid_size=0.8),
            dict(
                type='DerivedFeatures',
                keys=('relief', 'constant'),
                grid_size=0.8),
            dict(type='NormalizeColor'),
            dict(type='AlignGrid', grid_size=0.8),
            dict(type='ToTensor'),
            dict(
                type='Collect',
                feat_keys=['relief', 'strength', 'color', 'constant'],
                keys=('coord', 'grid_coord', 'segment', 'origin_segment',
                      'inverse'))
        ]),
    test=dict(
        type='DefaultDataset',
        data_root='set',
        split='val',
        transform=[
            dict(type='Copy', keys_dict=dict(segment='origin_segment')),
            dict(type='FirstInCell', grid_size=0.8),
            dict(
                type='DerivedFeatures',
                keys=('relief', 'constant'),
                grid_size=0.8),
            dict(type='NormalizeColor')
        ],
        test_mode=True,
        test_cfg=dict(
            voxelize=dict(
                type='GridSample',
                grid_size=0.8,
                return_grid_coord=True,
                mode='test'),
            crop=None,
            post_transform=[
                dict(type='AlignGrid', grid_size=0.8),
                dict(type='ToTensor'),
                dict(
                    type='Collect',
                    feat_keys=['relief', 'strength', 'color', 'constant'],
                    keys=('coord', 'grid_coord', 'index'))
            ],
            aug_transform=[[{
                'type': 'RandomScale',
                'scale': [1, 1]
            }]])))
hooks = [
    dict(type='CheckpointLoader'),
    dict(type='ModelHook'),
    dict(type='PeakMemoryLogger'),
    dict(type='IterationTimer', warmup_iter=2),
    dict(type='InformationWriter'),
    dict(type='SemSegEvaluator'),
    dict(type='CheckpointSaver'),
    dict(type='PreciseEvaluator', test_last=True)
]
train = dict(type='DefaultTrainer')
test = dict(type='SemSegTester', verbose=True)
save_path = 'host'
seed = 0
mix_prob = 0
evaluate = True
gradient_accumulation_steps = 1
amp_dtype = 'float16'
wandb_project = 'pointcept'
weight = None
batch_size_val = None
batch_size_test = None
clip_grad = None
param_dicts = None
wandb_key = None
resume = False
test_only = False
sync_bn = False
enable_amp = False
enable_wandb = False
empty_cache = False
empty_cache_per_epoch = False
find_unused_parameters = False
