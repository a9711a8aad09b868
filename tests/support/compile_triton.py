"""Compiles every Triton kernel to a cubin, which needs no GPU. Run it without TRITON_INTERPRET."""

import inspect

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from retrofpn_plugin.ops.attention import triton_kernel as attention
from retrofpn_plugin.ops.attention.inputs import AttentionInputs
from retrofpn_plugin.ops.gate import triton_kernel as gate
from retrofpn_plugin.ops.moments import triton_kernel as moments
from retrofpn_plugin.ops.neighbours import triton_kernel as neighbours
from retrofpn_plugin.ops.neighbours import triton_tree
from retrofpn_plugin.ops.norm_fold import triton_kernel as norm_fold
from retrofpn_plugin.ops.probe_inputs import make_probe_cloud
from retrofpn_plugin.ops.sampling import triton_kernel as sampling
from retrofpn_plugin.ops.triton_utils import morton

POINTER_TYPES = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


class CompileOnlyKernel:
    """Replaces a kernel, and compiles it with the arguments that its launcher passes."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile_kernel

    def compile_kernel(self, *args, **keywords):
        names = self.kernel.arg_names
        options = {name: keywords.pop(name) for name in list(keywords) if name not in names}
        signature = {
            name: POINTER_TYPES[value.dtype] if torch.is_tensor(value) else {int: "i32", float: "fp32"}[type(value)]
            for name, value in zip(names, args, strict=False)
        }
        if "constexprs" in inspect.signature(ASTSource).parameters:  # Triton 3.3 and later
            signature |= dict.fromkeys(keywords, "constexpr")
        for capability in (80, 90):
            target = GPUTarget("cuda", capability, 32)
            compiled = triton.compile(ASTSource(self.kernel, signature, keywords), target=target, options=options)
            assert compiled.asm["cubin"]
            if options.get("enable_fp_fusion") is False:
                assert "fma." not in compiled.asm["ptx"]
            print(self.kernel.fn.__name__, capability)
        for value in args:  # the outputs are uninitialised, and the launcher uses them as indices
            if torch.is_tensor(value) and value.dtype == torch.int64:
                value.zero_()


def main():
    for module in (attention, gate, moments, morton, neighbours, norm_fold, sampling, triton_tree):
        for name in [name for name in vars(module) if name.endswith("_kernel")]:
            setattr(module, name, CompileOnlyKernel(getattr(module, name)))
    coord, batch = make_probe_cloud(100, 0, torch.device("cpu"))
    index = torch.zeros(100, 12, dtype=torch.int32)
    for k in (1, 12):
        neighbours.find_neighbours([coord], [batch], 1, k, torch.int32)
    sampling.sample_points(coord, batch, torch.tensor([1, 1, 1]))
    layers = torch.zeros(1, 8, 3, requires_grad=True)
    norm_fold.compute_affine(layers, moments.sum_moments([coord], [coord], [index]), 1e-5)[0].sum().backward()
    variants = [(4, 12, torch.float16, False), (1, 32, torch.bfloat16, True), (4, 8, torch.float32, False)]
    for head_count, head_width, dtype, is_deterministic in variants:
        torch.use_deterministic_algorithms(is_deterministic)
        features = torch.zeros(100, head_count * head_width, dtype=dtype)
        inputs = AttentionInputs(
            features, features, features, coord, coord, index, torch.zeros(3, 4), torch.zeros(2 * head_count, 4)
        )
        gate.compute_output(features, features, features)
        gate.compute_gradients(features, features, features, features)
        attention.compute_output(inputs)
        attention.compute_gradients(inputs, features)


if __name__ == "__main__":
    main()
