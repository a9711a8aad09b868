"""List this module in `custom_imports`, and a built `pointops` searches and samples with our kernels."""

import pointops

from .shims import pointops as shim

for name in shim.__all__:
    setattr(pointops, name, getattr(shim, name))
