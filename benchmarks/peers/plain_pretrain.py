"""LoRA-DINO as it is usually written: two whole models, Pillow augmentation, float32. Prints tiles a second.

Usage: PATCH_FOLDER TIMM_NAME STEPS BATCH. The first step is not timed.
"""

import copy
import sys
import time

import peft
import timm
import torch
from torch import nn
from torchvision import datasets, transforms

folder, name, steps, batch = *sys.argv[1:3], *map(int, sys.argv[3:])


def view(blur: float, solarise: float) -> transforms.Compose:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(224, (0.4, 1), interpolation=transforms.InterpolationMode.BICUBIC),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            transforms.RandomGrayscale(0.2),
            transforms.RandomApply([transforms.GaussianBlur(13)], blur),
            transforms.RandomSolarize(128, solarise),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        backbone = timm.create_model(name, pretrained=True, num_classes=0, img_size=224)
        self.backbone = peft.get_peft_model(
            backbone, peft.LoraConfig(r=8, lora_alpha=16, target_modules=["qkv", "attn.proj"])
        )
        sizes = [nn.Linear(backbone.embed_dim, 2048), nn.GELU(), nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 256)]
        self.mlp, self.last = nn.Sequential(*sizes), nn.Linear(256, 65536, bias=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        unit = nn.functional.normalize
        return unit(self.mlp(self.backbone(images))) @ unit(self.last.weight).T


views = view(1, 0), view(0.1, 0.2)
loader = torch.utils.data.DataLoader(datasets.ImageFolder(folder, lambda image: [v(image) for v in views]), batch, True)
student = Model()
teacher, centre = copy.deepcopy(student).requires_grad_(False), torch.zeros(65536)
optimiser = torch.optim.AdamW([p for p in student.parameters() if p.requires_grad], 1e-4)
times = []
for _, (pair, _) in zip(range(steps), loader, strict=False):
    taught, guessed = teacher(torch.cat(pair)), student(torch.cat(pair))
    target = ((taught - centre) / 0.04).softmax(1).roll(batch, 0)
    (-target * (guessed / 0.1).log_softmax(1)).sum(1).mean().backward()
    optimiser.step()
    optimiser.zero_grad()
    for ours, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
        ours.data.lerp_(theirs.data, 0.0005)
    centre.lerp_(taught.mean(0), 0.1)
    times.append(time.perf_counter())
print((steps - 1) * batch / (times[-1] - times[0]))
