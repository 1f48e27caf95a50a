"""Adapt a detector to unlabelled images with a mean teacher.

    accelerate launch recipes/mean_teacher.py --model DETECTOR --target IMAGES --output DIR

Without arguments it runs on generated street scenes. `--help` lists the flags.
"""

from hf_daod.recipe.entry import main

if __name__ == "__main__":
    main("mean_teacher")
