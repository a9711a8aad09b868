# Trains the default network in under an hour on a CPU. A short schedule needs a faster-converging optimiser
# and less augmentation.
_base_ = ["./cls-ufonet-2-modelnet10.py"]

seed = 0
num_worker = 1
enable_wandb = False
batch_size = 16
epoch = 4
eval_epoch = 1
optimizer = dict(_delete_=True, type="AdamW", lr=0.001, weight_decay=0.05)
scheduler = dict(_delete_=True, type="OneCycleLR", max_lr=0.001, pct_start=0.1)
data = dict(
    train=dict(
        transform=[
            dict(type="FirstPoints", count=1024),
            dict(type="NormalizeCoord"),
            dict(type="ShufflePoint"),
            dict(type="RandomScale", scale=[0.85, 1.15], anisotropic=True),
            dict(type="ToTensor"),
            dict(type="Collect", keys=("coord", "category"), feat_keys=("coord",)),
        ]
    )
)
