_base_ = ["./semseg-pt-v1-0-base.py"]
custom_imports = dict(imports=["retrofpn_plugin"])
model = dict(type="RetroFPNSegmentor")
