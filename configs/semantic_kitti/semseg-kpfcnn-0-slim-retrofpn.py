_base_ = ["./semseg-kpfcnn-0-slim.py"]
custom_imports = dict(imports=["retrofpn_plugin"])
model = dict(type="RetroFPNSegmentor")
