_base_ = ["./cls-ufonet-0-hdf5.py"]

# The host's uniform sampling would include the normals in its distances.
source = dict(
    type="ModelNetDataset", data_root="data/modelnet40_normal_resampled", num_points=1024, uniform_sampling=False
)
data = dict(train=source, val=source, test=source)
del source
