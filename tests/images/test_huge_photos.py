import time
from concurrent.futures import ThreadPoolExecutor

from drawn_photos import encoded, scene

from metafit.images import colour, decode, person_pixels


def test_huge_photos_are_decoded_one_at_a_time(monkeypatch):
    inside, crowds, convert = [], [], colour.srgb

    def slowly(photo):
        inside.append(photo)
        time.sleep(0.02)  # room for another thread to come in
        crowds.append(len(inside))
        inside.pop()
        return convert(photo)

    monkeypatch.setattr(decode, "_HUGE_PIXELS", 1000)
    monkeypatch.setattr(colour, "srgb", slowly)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(person_pixels, [encoded(scene())] * 4, [(64, 64)] * 4))
    assert crowds == [1] * 4
