"""The checks of `pulmo doctor --run` at full size, for every aggregator, and two trials. It needs no Ray or weights.

With `--device cpu --small` it runs anywhere, which shows only that the script works.
"""

import argparse
import copy
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from pulmo_ray.base.devices import prepare_process
from pulmo_ray.checks.device import REMEDIES, DeviceChecks, Line, random_network, smooth_tiles
from pulmo_ray.checks.results import findings_of
from pulmo_ray.mil.registry import AGGREGATORS


class Fp8Linear(nn.Module):
    """A linear layer with one scale for its weight, and one for each input."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight8, self.scale = self.narrowed(linear.weight.cuda())
        self.bias = linear.bias

    @staticmethod
    def narrowed(x: Tensor) -> tuple[Tensor, Tensor]:
        scale = x.abs().amax().float().clamp(min=1e-12) / 448
        return (x / scale).to(torch.float8_e4m3fn), scale

    def forward(self, x: Tensor) -> Tensor:
        rows, scale = self.narrowed(x.flatten(0, -2))
        product = torch._scaled_mm(rows, self.weight8.T, scale, self.scale, self.bias, out_dtype=x.dtype)
        return product.unflatten(0, x.shape[:-1])


def fp8(checks: DeviceChecks) -> Iterator[Line]:
    """Try FP8, which `extract` does not offer."""
    if checks.device == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
        narrow = copy.deepcopy(network := random_network(name := checks.encoder_names[-1]))
        for parent in list(narrow.modules()):
            for child_name, child in parent.named_children():
                if isinstance(child, nn.Linear) and not child.in_features % 16 and not child.out_features % 16:
                    setattr(parent, child_name, Fp8Linear(child))
        yield f"{name} in FP8", True, checks.encoder_line(name, network, narrow, compiled=True)[2]


def decoding(checks: DeviceChecks, slide: str | None) -> Iterator[Line]:
    """Try decoding on the GPU. `extract` decodes on CPUs."""
    from torchvision.io import decode_jpeg, encode_jpeg

    jpegs = [encode_jpeg(torch.from_numpy(tile).permute(2, 0, 1), 90) for tile in smooth_tiles(checks.tiles)]
    ways = {"JPEG by torchvision": lambda device: torch.stack(decode_jpeg(jpegs, device=device))}
    if slide:
        from cucim.clara import CuImage

        image = CuImage(slide)
        region = [max(side // 2 - 1024, 0) for side in image.size("XY")], (2048, 2048)

        def read(device: str) -> Tensor:
            pixels = image.read_region(*region, device=device)
            return torch.as_tensor(np.asarray(pixels) if device == "cpu" else pixels, device=device)

        ways["cuCIM, 2048 px square"] = read
    for name, decode in ways.items():
        apart = (decode(checks.device).cpu().float() - decode("cpu")).abs().mean().item()
        there, here = (1000 * checks.seconds(partial(decode, device)) for device in (checks.device, "cpu"))
        yield name, apart < 1, f"{apart:.2f} grey levels apart; {there:.0f} ms, and {here:.0f} on a core"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--small", action="store_true", help="small encoders, and short bags")
    parser.add_argument("--slide", help="an .svs file, to try cuCIM's decoding on the GPU")
    parser.add_argument("only", nargs="*", help=f"{', '.join(REMEDIES)}, decoding or fp8; default: all")
    args = parser.parse_args()
    is_gpu = args.device == "cuda"
    if is_gpu and not torch.cuda.is_available():
        raise SystemExit("There is no GPU here.")
    prepare_process(torch.get_num_threads())
    print(torch.cuda.get_device_name() if is_gpu else "CPU", f"torch {torch.__version__}")

    aggregators = [name for name, spec in AGGREGATORS.items() if not spec.runs_hub_code]
    if args.small:
        checks = DeviceChecks(args.device, ["resnet50", "kaiko-s16"], aggregators, 4, 64)
    else:
        checks = DeviceChecks(args.device, ["resnet50", "uni", "virchow2"], aggregators, 512, 4096, 5, is_gpu)
    trials, failures = {"decoding": partial(decoding, checks, args.slide), "fp8": partial(fp8, checks)}, 0
    for name in args.only or [*REMEDIES, *trials]:
        for finding in findings_of(name, trials[name], "It is only a trial.") if name in trials else checks.run([name]):
            failures += bool(finding.remedy)
            print(f"{'WRONG' if finding.remedy else 'ok   '} {finding.name}: {finding.facts}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
