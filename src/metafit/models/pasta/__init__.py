"""PASTA-GAN++ (Xie et al., 2022): a generator that paints a person in another's outfit."""
