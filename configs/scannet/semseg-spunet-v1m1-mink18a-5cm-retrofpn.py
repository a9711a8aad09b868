_base_ = ["./semseg-spunet-v1m1-mink18a-5cm.py"]
custom_imports = dict(imports=["retrofpn_plugin"])
model = dict(type="RetroFPNSegmentor", level_weights=(2.0, 1.6, 1.2, 0.8, 0.4))
