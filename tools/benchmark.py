"""Print the speed and memory tables of docs/performance.md for each available device.

    python tools/benchmark.py [--sweep SCAN.bin] [--tile TILE.laz] [--only head neighbours ...]

Without input files it uses a generated scene. Peer libraries that are not installed are skipped, and listed on stderr.
"""

import argparse
import platform
from pathlib import Path

import numba
import torch
from benchmarks import backbones, clouds, head, operators, shims, ufo

# Each function takes the scenes and a device name, and yields the rows of its table.
SECTIONS = {
    "head": head.measure_head,
    "neighbours": operators.measure_neighbour_search,
    "sampling": operators.measure_sampling,
    "scaling": head.measure_scaling,
    "ufo": ufo.measure_ufonet,
    "backbones": backbones.measure_backbones,
    "shims": shims.measure_shim_cost,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweep", type=Path, help="a KITTI scan")
    parser.add_argument("--tile", type=Path, help="an aerial LAS or LAZ file")
    parser.add_argument(
        "--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the sections to run (default: all)"
    )
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--devices", nargs="+", choices=devices, default=devices, help="default: all available")
    args = parser.parse_args()
    scenes = clouds.load_scenes(args.sweep, args.tile)
    for device in args.devices:
        hardware = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
        print(f"\n{hardware}, {platform.machine()}, torch {torch.__version__}, Numba {numba.__version__}")
        for section in args.only:
            print(f"\n| {section} | Ours | Peer | Its figure | Result | Target |\n|---|--:|---|--:|--:|---|")
            for row in SECTIONS[section](scenes, device):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
