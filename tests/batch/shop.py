"""A folder of drawn people and garments, and ways to look at a run's results."""

import numpy as np
from drawn_photos import scene, shirt, shirt_mask
from PIL import Image

FOLDERS = ["--person", "test_img", "--garment", "test_clothes", "--mask", "test_edge"]


def stock(folder, people, garments):
    for kind in ("img", "clothes", "edge"):
        (folder / f"test_{kind}").mkdir()
    for number in range(people):
        scene(number).save(folder / f"test_img/p{number}.jpg")
    for number in range(garments):
        shirt((40 + 5 * number, 200 - 5 * number, 90)).save(folder / f"test_clothes/g{number}.jpg")
        shirt_mask().save(folder / f"test_edge/g{number}.png")


def pictures(folder):
    return {path.name: np.asarray(Image.open(path)).tobytes() for path in folder.glob("*.png")}


def inodes(folder):
    return {path.name: path.stat().st_ino for path in folder.glob("*.png")}
