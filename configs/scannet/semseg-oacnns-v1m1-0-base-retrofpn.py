_base_ = ["./semseg-oacnns-v1m1-0-base.py"]
custom_imports = dict(imports=["retrofpn_plugin"])
model = dict(type="RetroFPNSegmentor")
