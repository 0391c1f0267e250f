"""The encoders that are known by name. Each is a row of data."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pulmo_ray.base.records import Transform
from pulmo_ray.base.spelling import key_of

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """A timm `architecture` with its `arguments`; `variant` names a change that arguments cannot express.

    An architecture of "conch" or "conch-1.5" is built by its makers' code.
    """

    name: str
    architecture: str
    arguments: dict[str, Any] = field(default_factory=dict)
    variant: Literal["stage3", "swiglu", "conv-stem", "keep"] | None = None
    # The epsilon of a ViT's layer norms, where it is not timm's.
    norm_eps: float | None = None
    pooling: Literal["model", "cls", "cls+mean"] = "cls"
    transform: Transform = field(default_factory=Transform)
    tile_um: float = 128.0
    width: int | None = None
    # The hub repository, if there is one, and the names that its weights may have.
    repo: str | None = None
    repo_type: Literal["model", "dataset"] = "model"
    subfolder: str = ""
    files: tuple[str, ...] = WEIGHT_FILES
    # With a `base` encoder, the weights are a LoRA checkpoint to merge into that encoder's.
    base: str | None = None
    lora_alpha: float | None = None
    gated: bool = False
    licence: str = ""
    # The public archives of slides that its makers pretrained it on.
    pretrained_on: tuple[str, ...] = ()
    # It rises whenever a correction to the row gives other features, so that those are not mixed with earlier ones.
    revision: int = 1

    @property
    def needs_its_makers_code(self) -> bool:
        return self.architecture in ("conch", "conch-1.5")


_NC_ND = "CC BY-NC-ND 4.0"
_TCGA: tuple[str, ...] = ("TCGA",)
_SCALED = {"img_size": 224, "init_values": 1e-5}
# 224 px at 0.5 µm/px.
_PLAIN_20X_UM = 112.0
_HALVES = Transform(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
_BICUBIC = Transform(interpolation="bicubic")
_OPTIMUS = Transform(mean=(0.707223, 0.578729, 0.703617), std=(0.211883, 0.230117, 0.177517))
_LUNIT = Transform(
    resize=248,
    interpolation="bicubic",
    mean=(0.70322989, 0.53606487, 0.66096631),
    std=(0.21716536, 0.26081574, 0.20723464),
)

_VIRCHOW = EncoderSpec(
    name="virchow",
    repo="paige-ai/Virchow",
    architecture="vit_huge_patch14_224",
    arguments={**_SCALED, "mlp_ratio": 5.3375},
    variant="swiglu",
    pooling="cls+mean",
    transform=_BICUBIC,
    tile_um=_PLAIN_20X_UM,
    width=2560,
    gated=True,
    licence="Apache-2.0",
)
_VIRCHOW2 = replace(
    _VIRCHOW,
    name="virchow2",
    repo="paige-ai/Virchow2",
    arguments={**_VIRCHOW.arguments, "reg_tokens": 4},
    licence=_NC_ND,
)
_H_OPTIMUS = EncoderSpec(
    name="h-optimus-0",
    repo="bioptimus/H-optimus-0",
    architecture="vit_giant_patch14_reg4_dinov2",
    arguments=_SCALED,
    transform=_OPTIMUS,
    tile_um=_PLAIN_20X_UM,
    width=1536,
    gated=True,
    licence="Apache-2.0",
)

_ROWS = [
    EncoderSpec(
        name="resnet50",
        repo="timm/resnet50.tv_in1k",
        architecture="resnet50",
        variant="stage3",
        pooling="model",
        width=1024,
        licence="BSD-3-Clause",
    ),
    EncoderSpec(
        name="uni",
        repo="MahmoodLab/UNI",
        architecture="vit_large_patch16_224",
        arguments=_SCALED,
        width=1024,
        gated=True,
        licence=_NC_ND,
    ),
    EncoderSpec(
        name="uni2-h",
        repo="MahmoodLab/UNI2-h",
        architecture="vit_giant_patch14_224",
        arguments={
            **_SCALED,
            "embed_dim": 1536,
            "depth": 24,
            "num_heads": 24,
            "mlp_ratio": 5.33334,
            "reg_tokens": 8,
            "no_embed_class": True,
        },
        variant="swiglu",
        width=1536,
        gated=True,
        licence=_NC_ND,
    ),
    _VIRCHOW,
    _VIRCHOW2,
    replace(
        _VIRCHOW2,
        name="pulmofoundation",
        repo="david4real/PulmoFoundation",
        files=("PulmoFoundation-E2.pth",),
        base="virchow2",
        lora_alpha=16,
        tile_um=128.0,
        pretrained_on=("CPTAC",),
    ),
    EncoderSpec(
        name="prov-gigapath",
        repo="prov-gigapath/prov-gigapath",
        architecture="vit_giant_patch14_dinov2",
        arguments={**_SCALED, "patch_size": 16, "mlp_ratio": 5.33334},
        transform=Transform(resize=256, interpolation="bicubic"),
        width=1536,
        gated=True,
        licence="Apache-2.0, research only",
    ),
    EncoderSpec(
        name="ctranspath",
        repo="MahmoodLab/hest-bench",  # A third party's copy.
        repo_type="dataset",
        subfolder="fm_v1/ctranspath",
        files=("CHIEF_CTransPath.pth", "ctranspath.pth"),
        architecture="swin_tiny_patch4_window7_224",
        variant="conv-stem",
        pooling="model",
        tile_um=256.0,
        width=768,
        licence="AGPL-3.0",
        pretrained_on=_TCGA,
    ),
    _H_OPTIMUS,
    replace(_H_OPTIMUS, name="h-optimus-1", repo="bioptimus/H-optimus-1", licence=_NC_ND),
    EncoderSpec(
        name="h0-mini",
        repo="bioptimus/H0-mini",
        architecture="vit_base_patch14_reg4_dinov2",
        arguments={**_SCALED, "mlp_ratio": 5.33334},
        variant="swiglu",
        transform=_OPTIMUS.model_copy(update={"interpolation": "bicubic"}),
        tile_um=_PLAIN_20X_UM,
        width=768,
        gated=True,
        licence=_NC_ND,
        pretrained_on=_TCGA,
    ),
    EncoderSpec(
        name="gpfm",
        repo="majiabo/GPFM",
        files=("GPFM.pth",),
        architecture="vit_large_patch14_dinov2",
        arguments=_SCALED,
        transform=_BICUBIC,
        width=1024,
        licence=_NC_ND,
        pretrained_on=_TCGA,
    ),
    *(
        EncoderSpec(
            name=f"kaiko-{size}",
            repo=f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms",
            architecture=architecture,
            arguments={"img_size": 224},
            transform=_HALVES,
            width=width,
            licence="Kaiko non-commercial",
            pretrained_on=_TCGA,
        )
        for size, architecture, width in [
            ("s8", "vit_small_patch8_224", 384),
            ("s16", "vit_small_patch16_224", 384),
            ("b8", "vit_base_patch8_224", 768),
            ("b16", "vit_base_patch16_224", 768),
            ("l14", "vit_large_patch14_reg4_dinov2", 1024),
        ]
    ),
    *(
        EncoderSpec(
            name=f"lunit-s{patch}",
            repo=f"1aurent/vit_small_patch{patch}_224.lunit_dino",
            architecture=f"vit_small_patch{patch}_224",
            transform=_LUNIT,
            width=384,
            licence="Lunit non-commercial",
            pretrained_on=_TCGA,
        )
        for patch in (8, 16)
    ),
    EncoderSpec(
        name="phikon",
        repo="owkin/phikon",
        architecture="vit_base_patch16_224",
        norm_eps=1e-12,
        tile_um=_PLAIN_20X_UM,
        width=768,
        licence="Owkin non-commercial",
        pretrained_on=_TCGA,
    ),
    EncoderSpec(
        name="phikon-v2",
        repo="owkin/phikon-v2",
        architecture="vit_large_patch16_224",
        arguments=_SCALED,
        tile_um=_PLAIN_20X_UM,
        width=1024,
        licence="Owkin non-commercial",
        pretrained_on=("TCGA", "CPTAC"),
    ),
    *(
        EncoderSpec(
            name=f"hibou-{size.lower()}",
            repo=f"histai/hibou-{size}",
            architecture=architecture,
            arguments={**_SCALED, "mlp_ratio": ratio},
            variant="swiglu",
            transform=Transform(interpolation="bicubic", mean=(0.7068, 0.5755, 0.722), std=(0.195, 0.2316, 0.1816)),
            tile_um=_PLAIN_20X_UM,
            width=width,
            gated=True,
            licence="Apache-2.0",
        )
        for size, architecture, ratio, width in [
            ("b", "vit_base_patch14_reg4_dinov2", 5.33334, 768),
            ("L", "vit_large_patch14_reg4_dinov2", 5.34375, 1024),
        ]
    ),
    EncoderSpec(
        name="midnight",
        repo="kaiko-ai/midnight",
        architecture="vit_giant_patch14_dinov2",
        arguments=_SCALED,
        pooling="cls+mean",
        transform=_HALVES,
        tile_um=_PLAIN_20X_UM,
        width=3072,
        licence="MIT",
        pretrained_on=_TCGA,
    ),
    EncoderSpec(
        name="keep",
        repo="Astaxanthin/KEEP",
        architecture="vit_large_patch16_224",
        arguments=_SCALED,
        variant="keep",
        pooling="model",
        transform=_BICUBIC,
        width=768,
        licence="MIT",
    ),
    EncoderSpec(
        name="mstar",
        repo="Wangyh/mSTAR",
        architecture="vit_large_patch16_224",
        arguments=_SCALED,
        width=1024,
        gated=True,
        licence=_NC_ND,
        pretrained_on=_TCGA,
    ),
    EncoderSpec(
        name="conch",
        repo="MahmoodLab/CONCH",
        files=("pytorch_model.bin",),
        architecture="conch",
        pooling="model",
        transform=Transform(
            size=448,
            resize=448,
            interpolation="bicubic",
            mean=(0.48145466, 0.4578275, 0.40821073),
            std=(0.26862954, 0.26130258, 0.27577711),
        ),
        tile_um=256.0,
        width=512,
        gated=True,
        licence=_NC_ND,
    ),
    EncoderSpec(
        name="conch-1.5",
        repo="MahmoodLab/TITAN",
        files=("config.json",),
        architecture="conch-1.5",
        pooling="model",
        transform=Transform(size=448, resize=448),
        tile_um=256.0,
        width=768,
        gated=True,
        licence=_NC_ND,
    ),
]

CATALOGUE = {spec.name: spec for spec in _ROWS}

# Words in the names under which features of these and of other encoders are imported.
_PRETRAINED_ON = dict.fromkeys(["kaiko", "lunit", "musk", "chief"], _TCGA)


def pretraining_archives(*names: str) -> list[str]:
    """List the public archives that an encoder was pretrained on, from any name that it goes by."""
    known = _PRETRAINED_ON | {key_of(spec.name): spec.pretrained_on for spec in _ROWS}
    return sorted({archive for word, own in known.items() for archive in own if word in key_of(" ".join(names))})
