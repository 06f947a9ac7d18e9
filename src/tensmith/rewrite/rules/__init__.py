"""The rules, one file for each family. Importing the package fills the table."""

from tensmith.rewrite.rules import (
    affine,
    attention,
    convolutions,
    lookups,
    neutral,
    norms,
    products,
    resampling,
    sinking,
    slices,
    sums,
    views,
)

__all__ = [
    "affine",
    "attention",
    "convolutions",
    "lookups",
    "neutral",
    "norms",
    "products",
    "resampling",
    "sinking",
    "slices",
    "sums",
    "views",
]
