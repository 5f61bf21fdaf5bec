"""The image backbone of ACT and Diffusion Policy (He et al., 2015)."""
