"""The built-in recipes. Each is imported only when it is run, so that the command's help comes at once."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from hf_daod.core.errors import UserError, suggestion

if TYPE_CHECKING:
    from hf_daod.recipe.config import Recipe


class Listing(NamedTuple):
    location: str  # module:class
    purpose: str


RECIPES = {
    "adapt": Listing("hf_daod.methods.adapt:AdaptRecipe", "adapt a detector to unlabelled images, by our own method"),
    "source_only": Listing("hf_daod.methods.source_only:SourceOnlyRecipe", "train a detector on labelled images"),
    "mean_teacher": Listing("hf_daod.methods.mean_teacher:MeanTeacherRecipe", "adapt with a plain mean teacher"),
    "dru": Listing("hf_daod.methods.dru:DruRecipe", "adapt with DRU, as published"),
    "mrt": Listing("hf_daod.methods.mrt.recipe:MrtRecipe", "adapt with MRT, as published; it needs source labels"),
}


def load_recipe(name: str) -> "type[Recipe]":
    if name not in RECIPES:
        raise UserError(f"There is no recipe {name}.{suggestion(name, RECIPES)}")
    return resolve_name(RECIPES[name].location)
