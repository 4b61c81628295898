"""Notebook 12's numbers are those of its committed tables."""

from helpers import published, says


def test_the_search():
    searches = published("symmetries_by_fraction")
    enough = searches[searches.fraction >= 0.15]
    (order,) = set(enough.order)
    says("12", f"all {order} symmetries from 15%", f"2(p + 1) = {order}")
    assert enough.lookup.min() > 0.99
    assert set(searches.status[searches.fraction == 0.05]) == {"not enough evidence"}
    assert searches.right.all()


def test_the_race():
    arms = published("found_group").set_index("arm")
    steps, accuracy = arms.steps_to_99, arms.last_test_acc
    found, papers = steps["Augmentation, found group"], steps["Augmentation, the paper's group"]
    says("12", f"groks in {found:.0f} steps, while", f"and in {papers:.0f} with the paper's")
    says("12", f"still at {accuracy['Weight decay, no group']:.0%}")
    says("12", f"ends at {accuracy['LIHR-RAND, found group, α = 0.8']:.0%}")
    assert accuracy[["LIHR-RAND, found group", "LIHR-RAND, the paper's group"]].max() < 0.6
    assert accuracy["Lookup, found group"] > 0.999
