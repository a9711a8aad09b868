# Table 5, row VI: no hierarchical supervision.
_base_ = ["./semseg-pt-v1-0-base-retrofpn.py"]
model = dict(retro=dict(hierarchical=False))
