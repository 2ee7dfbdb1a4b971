"""Choosing the customer among a photo's figures, with stand-ins for the networks."""

import numpy as np
import pytest
from stand_in_search import NETWORKS, StandInSearch, body

from metafit.errors import InputError
from metafit.pipelines.tops.customer import find_customer, refuse_wearer, shows_anyone
from metafit.pipelines.tops.pose import Joint, PoseNetworks, Search

PHOTO = np.zeros((512, 800, 3), np.uint8)
CUSTOMER, HIDDEN, CUT = body(2), body(2, face=0), body(2.4, (0, -140), face=0)
POSTER = body(0.8, (550, 30))
TURNED = {"LEFT_SHOULDER": (56, 85, 136, 85)}
STORED = NETWORKS._replace(segmenter=None)


def outcome(*arguments, **options):
    """Give the chosen torso's length, or the code of the refusal."""
    try:
        chosen = find_customer(StandInSearch(PHOTO, *arguments, **options))
    except InputError as error:
        return error.code
    return chosen and round(chosen.torso)


@pytest.mark.parametrize("networks", [NETWORKS, STORED])
@pytest.mark.parametrize("customer", [CUSTOMER, HIDDEN, CUT])
def test_the_customer_wins_over_a_posters_face(customer, networks):
    assert outcome([POSTER, customer], networks=networks) == round(customer.torso)


@pytest.mark.parametrize(
    ("bodies", "things", "code"),
    [
        ([CUSTOMER, body(1.8, (400, 50))], [], "several_people"),
        ([CUSTOMER, body(1.8, (400, 50), face=0)], [], "several_people"),
        ([CUSTOMER, body(2, (240, 0))], [], "several_people"),  # shoulder to shoulder
        ([body(1.6), body(0.7, (500, 333))], [], "several_people"),  # the smaller stands nearer
        ([CUSTOMER, body(0.7, (500, 333))], [], "several_people"),  # the larger may be a poster
        ([CUSTOMER], [(500, 100, 700, 511)], "person_unclear"),
        ([body(0.8, (300, 0))], [(200, 150, 550, 511)], "person_unclear"),  # little is explained
        ([body(2, LEFT_HIP=(210, 150, 170, 170))], [], "not_upright"),
    ],
)
def test_doubt_is_a_refusal(bodies, things, code):
    assert outcome(bodies, things) == code


@pytest.mark.parametrize(
    "spills", [[np.s_[60:110, 70:121]], [np.s_[:167, 70:121], np.s_[130:136, 40:70]]]
)
def test_a_pose_whose_mask_spills_onto_a_neighbour_does_not_explain_them(spills):
    search = StandInSearch(PHOTO, [body(1.3, (-45, 0))], [(220, 0, 375, 333)])
    for spill in spills:
        search.bodies[0].region[spill] = True
    with pytest.raises(InputError, match=r"unclear whom|more than one"):
        find_customer(search)


def test_a_small_thing_on_the_wall_is_no_rival():
    assert outcome([CUSTOMER], [(550, 50, 700, 230)]) == 238


def test_someone_small_is_found_at_the_foot_of_a_poster():
    class Blinded(StandInSearch):
        def marked(self, view=None):
            return super().marked() if view and view.shift[1] else self.bodies[0].region.copy()

        def by_faces(self, view=None):
            return super().by_faces()[: 2 if view else 1]

    with pytest.raises(InputError, match="more than one"):
        find_customer(Blinded(PHOTO, [CUSTOMER, body(0.7, (500, 333))]))


def test_a_face_printed_on_a_worn_top_is_nobody():
    search = StandInSearch(PHOTO, [body(1.6, (38, 250)), CUSTOMER])
    assert round(find_customer(search).torso) == 238
    assert len(search.hidden) == 1


def test_the_body_alone_says_which_way_someone_faces():
    behind = body(2, **TURNED)
    assert outcome([behind], headless=behind) == "back_view"
    assert outcome([behind], headless=HIDDEN) == 238  # a phone in front of the face
    assert outcome([HIDDEN], headless=behind) == "back_view"  # hair that passed for a face


def test_an_ordinary_photo_takes_one_look_by_each_network():
    for networks, looks in ((NETWORKS, ["faces", "marked"]), (STORED, ["faces"])):
        search = StandInSearch(PHOTO[:, :384], [CUSTOMER], networks=networks)
        assert find_customer(search) is not None
        assert search.looks == looks


def test_small_people_are_looked_for_again_closely():
    search = StandInSearch(PHOTO, [body(1, (300, 256))])
    find_customer(search)
    assert search.looks.count("faces") == 1 + len(search.close_views()) == 7


def test_only_a_product_with_nobody_in_view_is_spared_the_close_search():
    search = StandInSearch(PHOTO, [], [(200, 50, 600, 470)])
    assert find_customer(search, is_product=lambda: True) is None
    assert search.looks.count("faces") == 1
    assert find_customer(StandInSearch(PHOTO, [body(0.7, (300, 200))]), lambda: True) is not None


@pytest.mark.parametrize("wearer", [CUSTOMER, HIDDEN, CUT])
def test_a_wearer_needs_no_face(wearer):
    with pytest.raises(InputError) as refusal:
        refuse_wearer(StandInSearch(PHOTO, [wearer]))
    assert refusal.value.code == "garment_is_worn"


def test_a_garment_is_nobody_even_with_a_face_on_it():
    search = StandInSearch(PHOTO, [body(1, (300, 200))], [(200, 50, 600, 470)])
    refuse_wearer(search)
    assert not shows_anyone(search)
    assert find_customer(search) is None


@pytest.mark.parametrize("size", [(1, 1), (2, 300), (300, 500), (900, 400)])
def test_every_view_is_marked_where_it_lies(size):
    def bright(inputs):
        return {"body": np.float32(inputs["square_pixels"][None, ..., 0] / 255)}

    def no_faces(_):
        return {"scores": np.zeros(1), "places": np.zeros((1, 12))}

    def no_body(_):
        joints, mask = np.zeros((max(Joint) + 2, 4)), np.zeros((1, 256, 256), np.float32)
        return {"joints": joints, "presence": [0], "body": mask}

    photo = np.zeros((*size, 3), np.uint8)
    photo[size[0] // 4 :, size[1] // 2 :] = 255
    search = Search(PoseNetworks(no_faces, no_body, bright), photo)
    assert find_customer(search) is None
    if min(size) > 100:
        for marked in search.marked(), np.any([*map(search.marked, search.close_views())], 0):
            assert marked[66:254, 130:254].all()
            assert marked.mean() == pytest.approx(3 / 8, abs=0.01)
        search.hide([(0, 0), size[::-1]])
        assert (search.marked().any(), photo.any()) == (False, True)
