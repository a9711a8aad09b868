_base_ = ["./semseg-kpfcnn-0-rigid.py"]
custom_imports = dict(imports=["retrofpn_plugin"])
model = dict(type="RetroFPNSegmentor")
