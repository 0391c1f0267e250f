"""Time one training step on a bag of 4,096 x 1,024. Usage: pulmo|peer abmil|transmil|mamba. Prints ms and MB.

The peers are torchmil and mambapy. Both sides use bf16 where the processor has it.
"""

import resource
import statistics
import sys
import time

import torch

side, name = sys.argv[1:]
bag = torch.randn(4096, 512 if name == "mamba" else 1024)
if side == "pulmo":
    from pulmo_ray.mil.mamba import Mamba
    from pulmo_ray.mil.registry import build_aggregator

    model = Mamba(512) if name == "mamba" else build_aggregator(name, 1024, 2)
    if name == "mamba":
        model(bag[:2]).sum().backward()  # Loads numba, whose memory is not the step's.
elif name == "mamba":
    from mambapy.mamba import MambaBlock, MambaConfig

    model, bag = MambaBlock(MambaConfig(d_model=512, n_layers=1)), bag[None]
else:
    from torchmil.models import ABMIL, TransMIL

    projection = torch.nn.Sequential(torch.nn.Linear(1024, 512), torch.nn.ReLU(), torch.nn.Dropout(0.25))
    model = (
        ABMIL((1024,), att_dim=128, feat_ext=projection)
        if name == "abmil"
        else TransMIL((1024,), att_dim=512, n_heads=8, n_landmarks=256)
    )
    bag = bag[None]

optimiser = torch.optim.Adam(model.parameters(), 2e-4, fused=side == "pulmo")
before, seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
while len(seconds) < 4 or sum(seconds) < 3:
    started = time.perf_counter()
    with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
        output = model(bag)
    getattr(output, "logits", output).float().square().mean().backward()
    optimiser.step()
    optimiser.zero_grad()
    seconds.append(time.perf_counter() - started)
print(1000 * statistics.median(seconds[1:]), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)
