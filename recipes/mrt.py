"""Adapt with Masked Retraining Teacher-student, from labelled source images and unlabelled target images.

    accelerate launch recipes/mrt.py --source LABELLED --target IMAGES --output DIR

Without arguments it runs on generated street scenes. `--help` lists the flags.
"""

from hf_daod.recipe.entry import main

if __name__ == "__main__":
    main("mrt")
