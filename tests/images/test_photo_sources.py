import io
import os
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from drawn_photos import SIZE, encoded, scene, shirt, shirt_mask
from PIL import Image

from metafit.errors import InputError
from metafit.images import garment_mask, garment_pixels, person_pixels

PIXELS, FILE = np.array(scene()), encoded(scene())
TENSOR = torch.from_numpy(PIXELS)


def piped(content):
    reading, writing = os.pipe()
    os.write(writing, content)
    os.close(writing)
    return os.fdopen(reading, "rb")


@pytest.mark.parametrize("make", [io.BytesIO, tempfile.TemporaryFile, tempfile.NamedTemporaryFile])
def test_a_file_is_read_whole_by_any_thread_and_left_as_it_stood(make):
    with make() as file, ThreadPoolExecutor(4) as pool:
        file.write(FILE)
        assert (np.array(list(pool.map(person_pixels, [file] * 8, [SIZE] * 8))) == PIXELS).all()
        assert file.tell() == len(FILE)


def test_a_stream_is_read_once():
    with piped(encoded(shirt())) as stream:
        assert garment_mask(stream) == garment_mask(shirt())
        with pytest.raises(InputError, match=r"^garment photo: .* a stream that has been read"):
            garment_mask(stream)


def test_an_unusable_file_is_named_with_the_cause(tmp_path):
    path = tmp_path / "me.png"
    for mode, cause in [("wb", "not open for reading"), ("r", "open as text"), ("rb", "empty")]:
        with path.open(mode) as file, pytest.raises(InputError, match=f"me.png: .*{cause}"):
            person_pixels(file, SIZE)
    with pytest.raises(InputError, match=r"^mask .*me.png: the file is closed"):
        garment_pixels(PIXELS, file, SIZE)


def test_tensors_and_buffers_give_the_same_pixels():
    planes = TENSOR.permute(2, 0, 1).contiguous()
    for source in (TENSOR, planes, planes[None], planes.numpy(), bytearray(FILE), memoryview(FILE)):
        assert (person_pixels(source, SIZE) == PIXELS).all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
def test_a_mask_of_zeros_and_ones_may_have_any_type(dtype):
    mask = torch.from_numpy(np.array(shirt_mask()) // 255).to(dtype)
    for form in (mask, mask[None], mask[None, None]):
        assert (garment_pixels(TENSOR, form, SIZE)[1][..., 0] == np.asarray(shirt_mask())).all()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (TENSOR / 255, "not float32, whose range could be"),
        (torch.stack([TENSOR] * 2), "not a batch"),
        (TENSOR[..., :2], "channels, not"),
        (TENSOR.to("meta"), "on the CPU"),
        (TENSOR.bfloat16(), "uint8"),
    ],
)
def test_an_ambiguous_tensor_is_refused_with_the_cause(source, cause):
    with pytest.raises(InputError, match=f"^person photo: .*{cause}"):
        person_pixels(source, SIZE)


def test_a_jpeg_that_was_loaded_or_sent_to_another_process_is_read():
    image = Image.open(io.BytesIO(encoded(shirt(), "JPEG", progressive=True)))
    expected = person_pixels(image, SIZE)
    for source in (image, pickle.loads(pickle.dumps(image))):
        assert (person_pixels(source, SIZE) == expected).all()
