"""The pieces that families share: backbones, norms, transformer layers and class heads."""
