"""Models whose code is on the Hugging Face hub. Callers make sure first that the user trusts it."""

from functools import cache
from typing import Any

from pulmo_ray.base.errors import InputError


@cache
def hub_model(repo: str) -> Any:
    try:
        from transformers import AutoModel

        return AutoModel.from_pretrained(repo, trust_remote_code=True).eval().requires_grad_(False)
    except Exception as error:  # It is not our code.
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{repo} cannot be loaded ({cause}). Accept its terms at https://huggingface.co/{repo}, run "
            "`hf auth login`, and install the packages that its page names."
        ) from error
