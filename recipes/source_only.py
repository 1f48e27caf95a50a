"""Train a detector on labelled images.

    accelerate launch recipes/source_only.py --source LABELLED --output DIR

Without arguments it runs on generated street scenes. `--help` lists the flags.
"""

from hf_daod.recipe.entry import main

if __name__ == "__main__":
    main("source_only")
