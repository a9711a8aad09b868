_base_ = ["./semseg-pt-v3m1-0-slim.py"]
model = dict(backbone=dict(type="PT-v3m2"))
