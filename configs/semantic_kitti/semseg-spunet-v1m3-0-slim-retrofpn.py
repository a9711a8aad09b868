_base_ = ["./semseg-spunet-v1m3-0-slim.py"]
custom_imports = dict(imports=["retrofpn_plugin"])
model = dict(type="RetroFPNSegmentor")
