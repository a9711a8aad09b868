_base_ = ["./semseg-kpfcnn-1-deform.py"]
custom_imports = dict(imports=["retrofpn_plugin"])
model = dict(type="RetroFPNSegmentor")
