# KP-FCNN with the data and schedule of the stock Point Transformer V1.
_base_ = ["./semseg-pt-v1-0-base.py"]
custom_imports = dict(imports=["retrofpn_plugin"])
model = dict(backbone=dict(type="KPFCNN", grid_size=0.04))
