from dataclasses import field, replace

from hlocc.frozen import frozen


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
