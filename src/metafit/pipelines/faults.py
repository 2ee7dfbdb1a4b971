"""Why a person's photo is refused: each code, with the words for a shopper."""

_STAND = "stand upright and face the camera"
FAULTS = {
    "several_people": "it shows more than one person; take a photo of yourself alone",
    "person_unclear": (
        "it is unclear whom to dress; stand alone, clear of other people, posters and clothes"
    ),
    "torso_cut_off": (
        "the upper body is not all in it; step back, to show both shoulders and the hips"
    ),
    "not_upright": f"the person is bent over or lying down; {_STAND}",
    "side_view": f"the person is seen from the side; {_STAND}",
    "back_view": f"the person is seen from behind; {_STAND}",
    "person_too_small": "the person is too small in it; come closer, or use a larger photo",
}
