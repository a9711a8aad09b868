_base_ = ["./semseg-oacnns-v1m1-0-slim.py"]
custom_imports = dict(imports=["retrofpn_plugin"])
model = dict(type="RetroFPNSegmentor")
