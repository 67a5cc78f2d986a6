"""Which folders are classes. Each file's right class is the folder that its test put it in."""

import os

import pytest

import ringfeed
from helpers.advice import classes, column, doubt, options_in, paths_in
from helpers.class_folders import write_files

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def photos(root, *folders):
    return write_files(root, [f"{folder}/0.jpg" for folder in folders])


def named_labels(records):
    return [classes(records)[label] for label in column(records, "label")]


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("train", "val", "test"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
        ("Training/images", "Validation/images", "Testing/images"),
    ],
)
def test_a_class_has_one_label_in_every_part(read, root, train, val, test):
    parts = {train: ["ant", "bee", "cat"], val: ["ant", "cat"], test: ["bee", "dog"]}
    for part, names in parts.items():
        photos(root / part, *names)
    (root / val / "bee").mkdir()
    for part, names in parts.items():
        for name in (part, part.partition("/")[0], f"{part}/*/*.jpg"):
            records = read(f"root/{name}")
            assert classes(records) == ["ant", "bee", "cat", "dog"], name
            assert named_labels(records) == names


def test_only_parts_with_the_same_classes_count(read, root):
    photos(
        root,
        "train/cat",
        "train/dog",
        "train/fox",
        "test/all",
        "turing_test/ant",
        "turing_test/cat",
    )
    photos(root, "val/dog/june", "val/dog/july")
    assert classes(read("root/train")) == ["cat", "dog", "fox"]
    assert column(read("root/val"), "label") == [1, 1]
    assert (
        classes(read("root/train/{dog,fox}")) == classes(read("root/train/[df]*")) == ["dog", "fox"]
    )


def test_a_part_that_cannot_be_listed_asks_for_the_classes(root, monkeypatch):
    def scandir(path, real=os.scandir):
        if path.endswith("train"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    photos(root, "train/ant", "train/cat", "val/cat")
    monkeypatch.setattr(os, "scandir", scandir)
    assert "classes=" in doubt("may have more classes", ringfeed.read, root / "val")
    assert column(ringfeed.read(root / "val", classes=["ant", "cat"]), "label") == [1]


def test_wrappers_and_lists_of_roots_give_the_classes(read, root):
    photos(root, "june/Pets/cat", "june/Pets/dog/pups", "july/cat", "july/fox")
    assert named_labels(read("root/june")) == ["cat", "dog"]
    records = read(["root/june", "root/july"])
    assert column(records, "label") == [0, 1, 0, 2] and classes(records) == ["cat", "dog", "fox"]
    photos(root, "june/Pets")
    for names in ("root/june", ["root/june", "root/july"]):
        assert "june/Pets/*/*" in doubt("no label", read, names)


def test_listed_folders_are_classes_unless_their_subfolders_may_be(read, root):
    photos(root, "a/cat/images", "a/dog/images", "b/cat/manx", "b/dog/pug")
    assert named_labels(read("root/a/{cat,dog}")) == named_labels(read("root/a")) == ["cat", "dog"]
    remedy = doubt("listed folders, or their subfolders", read, "root/b/{cat,dog}")
    assert named_labels(read("root/b/{cat,dog}", **options_in(remedy))) == ["cat", "dog"]
    assert named_labels(read("root/b/{cat,dog}", **options_in(remedy, 1))) == ["manx", "pug"]


@pytest.mark.parametrize(
    ("train", "held"), [("train", "val"), ("seg_train", "seg_test"), ("x/train2017", "x/val2017")]
)
def test_the_parts_of_a_data_set_are_not_read_as_one(read, root, train, held):
    photos(root, *(f"{part}/{name}" for part in (train, held) for name in ("bus", "train")))
    for columns in (None, ["path"]):
        remedy = doubt("several parts", read, "root", columns=columns)
    assert column(read(paths_in(remedy)), "bytes") == [
        f"{train}/{name}/0.jpg".encode() for name in ("bus", "train")
    ]
    assert column(read(paths_in(remedy, 1)), "label") == [0, 1, 0, 1]


def test_flat_parts_are_classes_only_if_the_user_says_so(read, root):
    photos(root, "train", "test")
    remedy = doubt("labels would tell the parts", read, ["root/train", "root/test"])
    assert read(["root/train", "root/test"], **options_in(remedy)).count() == 2
    assert column(read("root", classes=["train", "test"]), "label") == [1, 0]


@pytest.mark.parametrize(
    "names",
    [
        ["bus", "car", "train"],
        ["alley", "bar", "test_tube", "train_station", "valley"],
        ["mask", "no_mask"],
    ],
)
def test_classes_that_resemble_parts_or_pairs_are_classes(root, names):
    assert named_labels(ringfeed.read(photos(root, *names))) == names


def test_images_beside_masks_are_pairs(read, root):
    write_files(root, ["images/1.jpg", "masks/1.png"])
    remedy = doubt("look like pairs", read, "root")
    assert read(paths_in(remedy)).head().to_pylist() == [
        {"path": "1", "images": b"images/1.jpg", "masks": b"masks/1.png"}
    ]
    assert column(read("root", **options_in(remedy)), "label") == [0, 1]


def test_an_empty_subfolder_is_a_class_only_if_the_user_says_so(read, root):
    for part in ("train", "val"):
        (photos(root / part, "cat", "dog") / "backup").mkdir()
    remedy = doubt("'backup' gives no row", read, "root/train")
    assert column(read("root/train", **options_in(remedy)), "label") == [0, 1]
    assert column(read("root/train", **options_in(remedy, 1)), "label") == [1, 2]


def test_a_cache_among_the_classes_is_none_of_them(root):
    assert ringfeed.read(photos(root, "cat", "dog")).cache(root).count() == 2
    assert classes(ringfeed.read(root)) == ["cat", "dog"]


def test_classes_give_the_order_and_every_file_needs_one(read, root):
    photos(root, "a/cat", "b/dog", "fox")
    remedy = doubt(r"fox/0\.jpg: lies in no folder", read, "root", classes=["dog", "ant", "cat"])
    records = read("root", classes=["dog", "ant", "cat"], **options_in(remedy))
    assert column(records, "label") == [2, 0] and classes(records) == ["dog", "ant", "cat"]
    assert column(read("root/fox", classes=["cat", "fox"]), "label") == [1]
    for wrong in ("cat", [], ["cat", "cat"], {"cat"}, [1]):
        with pytest.raises(ValueError, match="classes must be"):
            read("root", classes=wrong)


def test_photos_may_tell_their_parts_by_their_own_names(read, root):
    train, test = ["Train_0.jpg", "Train_1.jpg"], ["Test_0.jpg"]
    write_files(root, train + test)
    remedy = doubt("several parts", read, "root")
    assert column(read(paths_in(remedy)), "path") == train
    assert column(read(paths_in(remedy, 1)), "path") == test + train
    write_files(root, ["bus.jpg", "car.jpg", "van.jpg"])
    assert read("root").count() == 6


def test_the_pairs_that_are_advised_are_folders_of_media(read, root):
    write_files(root, ["JPEGImages/1.jpg", "SegmentationClass/1.png"])
    (root / "Annotations").mkdir()
    records = read(paths_in(doubt("look like pairs", read, "root")))
    assert column(records, "segmentationclass") == [b"SegmentationClass/1.png"]


def test_the_nearest_part_on_a_path_has_the_siblings(read, root):
    write_files(root, ["test_1/train/a/0.jpg", "test_1/train/b/0.jpg", "test_1/val/b/0.jpg"])
    (root / "test_2").mkdir()
    assert column(read("root/test_1/val"), "label") == [1]
