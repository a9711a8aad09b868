# Table 5, row IV: no gate.
_base_ = ["./semseg-pt-v1-0-base-retrofpn.py"]
model = dict(retro=dict(gate=False))
