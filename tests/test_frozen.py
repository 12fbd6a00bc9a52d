import pickle
from dataclasses import FrozenInstanceError, field, replace
from functools import cached_property

import pytest

from hlocc.support.frozen import frozen


@frozen
class Point:
    x: int
    y: int = field(default=0, repr=False)


@frozen
class Pixel(Point):
    pass


@frozen(eq=False)
class Node:
    x: int


def test_records_of_one_class_are_equal_by_their_fields():
    assert {Point(1, 2), Point(1, 2), replace(Point(1), y=2), Point(2, 1)} == {Point(1, 2), Point(2, 1)}
    assert Point(1) != Pixel(1) and Point(1) != (1, 0)


def test_without_eq_a_record_equals_only_itself():
    assert len({node := Node(1), node, Node(1)}) == 2


def test_its_text_shows_its_class_and_its_fields():
    assert repr(Pixel(1, 2)) == "Pixel(x=1)"


@frozen(slots=False)
class Path:
    points: list = field(default_factory=list)

    @cached_property
    def length(self):
        return len(self.points)


@pytest.mark.parametrize(("record", "name"), [(Point(1), "x"), (Pixel(1), "y"), (Node(1), "x"), (Path(), "points")])
def test_a_record_cannot_change(record, name):
    with pytest.raises(FrozenInstanceError):
        setattr(record, name, 2)
    with pytest.raises(FrozenInstanceError):
        delattr(record, name)


def test_a_record_without_slots_keeps_what_it_works_out():
    assert Path([1, 2]).length == 2 and Path().points is not Path().points


def test_a_record_survives_pickling():
    assert pickle.loads(pickle.dumps([Pixel(1, 2), Path([3])])) == [Pixel(1, 2), Path([3])]
