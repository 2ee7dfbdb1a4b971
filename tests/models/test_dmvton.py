"""DM-VTON: its checkpoints, what the rewrites make of it, and each kind of bundle."""

import functools

import numpy as np
import pytest
import torch
from networks import narrow_network, released_states
from published import assert_published_keys, assert_published_pictures
from whole_builds import BUILDS, assert_it_builds, rewrites_matched

from metafit.errors import CheckpointError
from metafit.models import checkpoint
from metafit.models.dmvton import DmVton
from metafit.models.mobile import MobileGenerator

pytestmark = pytest.mark.usefixtures("quick_traces")

load_checkpoint = functools.partial(checkpoint.load_checkpoint, corners="aligned")


@pytest.fixture
def states():
    return released_states(narrow_network("dmvton"))


def as_trained(folder, states, name="dmvton_pf_{}.pt"):
    for half, state in zip(("warp", "gen"), states, strict=True):
        content = {"epoch": 100, "best_fid": np.float64(28), "model": state, "optimizer": {}}
        torch.save(content, folder / name.replace("{}", half))
    return folder


def teacher(states):
    first = ("cond_mobile.first_layer.0.weight", 45), ("backbone.features.0.0.weight", 8)
    return [s | {key: torch.ones(8, n, 3, 3)} for s, (key, n) in zip(states, first, strict=True)]


@pytest.mark.parametrize(
    "name", ["dmvton_pf_{}.pt", "pf_{}_best.pt", "pf_{}_epoch_{epoch}.pt", "mobile_{}.pt"]
)
def test_the_authors_files_load(name, states, tmp_path, checkpoint_of):
    states[0]["aflow_net.weight"] = torch.ones(4, 1, 3, 3)
    loaded = load_checkpoint(as_trained(tmp_path, states, name))
    assert loaded.network.architecture == "dmvton"
    assert loaded.sha256 == load_checkpoint(checkpoint_of("dmvton")).sha256
    assert load_checkpoint(tmp_path, corners="unaligned").network.corners == "unaligned"


def test_the_hash_does_not_depend_on_whether_smooth_is_shared(states, tmp_path):
    first = {
        k: states[0][k[: k.rindex(".") - 1] + "0" + k[k.rindex(".") :]]
        for k in states[0]
        if "smooth" in k
    }
    hashes = {
        load_checkpoint(as_trained(tmp_path, [states[0] | smooth, states[1]])).sha256
        for smooth in (first, {key: value.clone() for key, value in first.items()})
    }
    assert len(hashes) == 1


def test_several_pairs_in_one_folder_are_named(states, tmp_path):
    as_trained(as_trained(tmp_path, states, "pf_{}_best.pt"), states, "pf_{}_last.pt")
    with pytest.raises(CheckpointError, match=r"pf_warp_best\.pt, pf_warp_last\.pt.*--warp and"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["pb_{}_last.pt", "big_{}_epoch_7.pth"])
def test_a_teacher_is_refused_alone_and_passed_over_beside_its_student(name, states, tmp_path):
    with pytest.raises(CheckpointError, match="is a teacher"):
        load_checkpoint(as_trained(tmp_path, teacher(states), name))
    assert isinstance(load_checkpoint(as_trained(tmp_path, states)).network, DmVton)


def test_each_half_goes_by_its_own_keys(states, tmp_path):
    others = released_states(narrow_network("pfafn"))
    for warp, gen, architecture in ((states, others, "dmvton"), (others, states, "pfafn")):
        folder = as_trained(tmp_path, [warp[0], gen[1]])
        network = load_checkpoint(folder, corners="aligned").network
        assert network.architecture == architecture
        assert isinstance(network.generator, MobileGenerator) == (gen is states)
        assert np.isfinite(network.answer(network.probe((64, 64)))["tryon"]).all()


def test_a_missing_tensor_has_the_authors_name(states, tmp_path):
    del states[1]["invres2.conv.4.running_var"]
    with pytest.raises(CheckpointError, match=r"invres2\.conv\.4\.running_var is missing"):
        load_checkpoint(as_trained(tmp_path, states))


def test_what_the_rewrites_match():
    """Its pyramid is bilinear, so `compose_pyramid` must leave it alone."""
    assert rewrites_matched("dmvton") == {
        "fold_batch_norm": 78,
        "fuse_upsampling": 1,
        "split_by_photo": 5,
        "fuse_leaky_relu": 5,
        "fuse_warps": 20,
        "fuse_flow_composition": 9,
    }


@pytest.mark.parametrize(("backend", "precision"), BUILDS)
def test_it_builds(backend, precision, checkpoint_of, tmp_path):
    assert_it_builds(checkpoint_of("dmvton"), backend, precision, tmp_path)


def test_keys_and_shapes_are_the_published_ones(reference_data):
    with torch.device("meta"):
        assert_published_keys(DmVton(), reference_data / "dmvton")


@pytest.mark.slow
def test_the_published_pictures(reference_data, tmp_path):
    assert_published_pictures(reference_data / "dmvton", tmp_path)
