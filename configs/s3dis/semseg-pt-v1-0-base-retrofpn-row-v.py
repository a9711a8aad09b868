# Table 5, row V: no position terms.
_base_ = ["./semseg-pt-v1-0-base-retrofpn.py"]
model = dict(retro=dict(position=False))
