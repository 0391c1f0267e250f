"""The loop that CLAM and TRIDENT run: OpenSlide, Pillow and float32 timm. It is given the tiles' positions.

Usage: SLIDES ENCODER OUT STORE.
"""

import sys
from pathlib import Path

import numpy as np
import openslide
import pyarrow.parquet as pq
import timm
import torch
from torchvision import transforms

slides, encoder, out, store = sys.argv[1:]
if encoder == "resnet50":
    model = timm.create_model("resnet50.tv_in1k", pretrained=True, num_classes=0).eval()
    model.layer4 = torch.nn.Identity()
    resize = transforms.Resize(224)
else:
    model = timm.create_model(encoder.removeprefix("timm:"), pretrained=True, num_classes=0, img_size=224).eval()
    resize = transforms.Resize(224, transforms.InterpolationMode.BICUBIC)
normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
transform = transforms.Compose([resize, transforms.ToTensor(), normalise])

tiles = 0
for shard in sorted(Path(store).glob("features/*/*.parquet")):
    slide = openslide.OpenSlide(Path(slides, f"{shard.stem}.svs"))
    side = round(128 / float(slide.properties["openslide.mpp-x"]))
    corners = pq.read_table(shard, columns=["x", "y"]).to_pandas().to_numpy().tolist()
    features = []
    for start in range(0, len(corners), 32):
        images = [slide.read_region(xy, 0, (side, side)).convert("RGB") for xy in corners[start : start + 32]]
        with torch.inference_mode():
            features.append(model(torch.stack([transform(image) for image in images])))
    np.save(Path(out, shard.stem), torch.cat(features).numpy())
    tiles += len(corners)
print(tiles)
