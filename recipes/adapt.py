"""Adapt a detector to unlabelled images, by hf_daod's own method.

    accelerate launch recipes/adapt.py --model DETECTOR --target IMAGES --output DIR

Without arguments it runs on generated street scenes. `--help` lists the flags.
"""

from hf_daod.recipe.entry import main

if __name__ == "__main__":
    main("adapt")
