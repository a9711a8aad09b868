# Table 5, row III: with cross-attention, but no position terms or gate.
_base_ = ["./semseg-pt-v1-0-base-retrofpn.py"]
model = dict(retro=dict(position=False, gate=False))
