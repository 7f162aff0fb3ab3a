import pytest

from nybble import Quantizer, Recipe
from nybble.framework.recipes import match_overrides

PATHS = [f"blocks/{block}/{name}" for block in range(12) for name in ("attention/qkv", "mlp/up")] + ["head"]


def matched(overrides):
    return {path: recipe.name for path, recipe in match_overrides(PATHS, overrides).items()}


def test_a_pattern_covers_what_is_below_it_and_no_longer_name():
    assert list(matched({"blocks/1": "bf16"})) == ["blocks/1/attention/qkv", "blocks/1/mlp/up"]


def test_negative_indices_count_from_the_end():
    assert matched({"blocks/-1/mlp": "bf16", "blocks/-12/*/qkv": "fp8"}) == {
        "blocks/11/mlp/up": "bf16",
        "blocks/0/attention/qkv": "fp8",
    }


def test_a_later_pattern_wins():
    recipes = matched({"*/mlp": "nvfp4", "blocks/[01]": "bf16"})
    assert (recipes["blocks/1/mlp/up"], recipes["blocks/10/mlp/up"]) == ("bf16", "nvfp4")


@pytest.mark.parametrize("pattern", ["blocks/12", "blocks/-13", "block", "head/-1"])
def test_a_pattern_must_match(pattern):
    with pytest.raises(ValueError, match=r"matches no layer.*blocks/0/attention/qkv"):
        matched({pattern: "bf16"})


PLAIN, ROTATED = Quantizer("nvfp4"), Quantizer("nvfp4", rotation=16)
FRESH = Quantizer("nvfp4", rotation=16, fresh_signs=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"wgrad": (PLAIN, ROTATED)}, "rotate both operands of a matmul alike"),
        ({"wgrad": (FRESH, ROTATED)}, "rotate both operands of a matmul alike"),
        ({"dgrad": None}, "all of fprop, dgrad and wgrad"),
        ({"dgrad": ("nvfp4", "nvfp4")}, "a pair of Quantizers"),
        ({"fprop": (FRESH, FRESH)}, "fresh signs in fprop"),
        ({"fprop": (ROTATED, ROTATED), "requantize": True}, "give it a basis"),
        ({"fprop": (Quantizer("fp8"), PLAIN), "requantize": True}, "MX or NVFP4 format"),
        ({"dgrad": (PLAIN, Quantizer("nvfp4_unit")), "requantize": True}, "fixed bound"),
        ({"basis": 24}, "A basis is 0 or one of"),
    ],
)
def test_inconsistent_recipes_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        Recipe("mine", **dict.fromkeys(("fprop", "dgrad", "wgrad"), (PLAIN, PLAIN)) | changes)
