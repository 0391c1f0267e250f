"""LazySlide with its own defaults, on the same network and field of view. Usage: SLIDES ENCODER OUT."""

import sys
from pathlib import Path

import lazyslide as zs
import numpy as np
import torch
from lazyslide_models import TimmModel

slides, encoder, out = sys.argv[1:]
if encoder == "resnet50":
    model = TimmModel("resnet50.tv_in1k")
    model.model.layer4 = torch.nn.Identity()  # Cut after stage 3, as ours is.
else:
    model = TimmModel(encoder.removeprefix("timm:"), img_size=224)
    model.img_size = (224, 224)

tiles = 0
for path in sorted(Path(slides).glob("*.svs")):
    wsi = zs.open_wsi(str(path), store=None)
    zs.pp.find_tissues(wsi)
    zs.pp.tile_tissues(wsi, 256, mpp=0.5)
    features = zs.tl.feature_extraction(wsi, model, model_name="peer", return_features=True)
    np.save(Path(out, path.stem), features)
    tiles += len(features)
print(tiles)
