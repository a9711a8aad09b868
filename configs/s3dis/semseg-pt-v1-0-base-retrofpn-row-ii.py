# Table 5, row II: hierarchical supervision only.
_base_ = ["./semseg-pt-v1-0-base-retrofpn.py"]
model = dict(retro=dict(attention=False))
