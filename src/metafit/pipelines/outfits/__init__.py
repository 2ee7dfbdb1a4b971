"""PASTA-GAN++'s steps on the host: from two people's photos to one in the other's outfit."""
