_base_ = ["./semseg-spunet-v1m1-mink18a.py"]
custom_imports = dict(imports=["retrofpn_plugin"])
model = dict(type="RetroFPNSegmentor")
