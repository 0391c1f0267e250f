"""A slide's µm per pixel: from the user, or else from the file if it can be believed."""

from pulmo_ray.base.errors import SlideError
from pulmo_ray.slides.slide import Slide

FINEST_MPP = 0.08
MAX_SIDE_MM = 300
_REMEDY = "Give its µm per pixel with --mpp, or in a manifest's mpp column"


def resolve_mpp(slide: Slide, override: float | None, fallback: float | None) -> tuple[float, str]:
    """The scale and where it came from. `fallback` never replaces a believable scale in the file."""
    doubt = _doubt(slide)
    if override is None and doubt is None and slide.stated_mpp:
        return sum(slide.stated_mpp) / 2, slide.mpp_source
    given = override or fallback
    if given is None:
        raise SlideError(f"{doubt}. {_REMEDY}")
    if given < FINEST_MPP or given * max(slide.size) > MAX_SIDE_MM * 1000:
        raise SlideError(
            f"the given scale of {given:g} µm/px is absurd: the slide would be {given * max(slide.size) / 1000:.3g} mm "
            "long. A 20x scan has about 0.5 µm/px, and a 40x scan 0.25"
        )
    return given, "user"


def _doubt(slide: Slide) -> str | None:
    if slide.stated_mpp is None or not min(slide.stated_mpp) > 0:
        return "no scale: the file does not state its µm/px (mpp)"
    x, y = slide.stated_mpp
    # TIFF writers put in a print resolution, 72 to 2,400 dpi, when they know no scale.
    coarsest = 10 if slide.mpp_source == "tiff" else 50
    if not FINEST_MPP <= x <= coarsest or x * max(slide.size) > MAX_SIDE_MM * 1000:
        return f"no usable scale: the file states an absurd {x:.4g} µm/px (mpp)"
    if abs(x / y - 1) > 0.02:
        return f"no usable scale: the pixels are not square ({x:.4g} by {y:.4g} µm/px)"
    # An objective of power p gives about 10 / p µm/px. Coarser is common: a reduced copy keeps the power.
    if slide.objective and x * slide.objective < 2.5:
        return f"no usable scale: {x:.4g} µm/px (mpp) is absurd for a {slide.objective:g}x objective"
    return None
