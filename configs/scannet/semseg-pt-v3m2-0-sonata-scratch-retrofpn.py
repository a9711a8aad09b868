_base_ = ["./semseg-pt-v3m2-0-sonata-scratch.py"]
custom_imports = dict(imports=["retrofpn_plugin"])
model = dict(type="RetroFPNSegmentor")
