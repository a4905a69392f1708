import pytest

from vitproof import InputError
from vitproof.label_map import LabelIndex, LabelMap, get_imagenet_ids, get_imagenet_lemmas, resolve_class_list


def test_classes_match_by_name_not_by_index():
    label_map = LabelMap(("10", "100", "2", "Café au_lait", "a", "A"))
    assert label_map.match_names(["2", "10", "cafe\u0301 AU lait", "A", "a"], "data") == [2, 0, 3, 5, 4]
    with pytest.raises(InputError, match=r"no class 'cafe ole'.*Closest: Café au_lait"):
        label_map.match_names(["cafe ole"], "data")


def test_imagenet_classes_match_by_wordnet_id_index_or_lemma():
    label_map = LabelMap(tuple(get_imagenet_lemmas()))
    class_names = ["n01443537", "10", "Great_white_shark", "Tinca tinca", "missile"]
    assert label_map.match_names(class_names, "data") == [1, 10, 2, 0, 657]
    assert len(set(label_map.display_names)) == 1000
    with pytest.raises(InputError, match="'crane' could be n02012849 or n03126707"):
        label_map.match_names(["crane"], "data")


IMAGEFOLDER_ORDER = tuple(sorted(map(str, range(12))))


def create_unnamed_label_map(output_count):
    return LabelMap(tuple(map(str, range(output_count))), has_placeholder_names=True)


@pytest.mark.parametrize(("output_count", "class_names"), [(12, IMAGEFOLDER_ORDER), (12, "02"), (3, "12"), (2, "ab")])
def test_unnamed_model_requires_the_class_order(output_count, class_names):
    label_map = create_unnamed_label_map(output_count)
    assert not label_map.has_same_classes(class_names)
    with pytest.raises(InputError, match=r"classes=\[\.\.\.\]"):
        label_map.match_names(list(class_names), "data")


def test_unnamed_model_matches_single_digits_and_integer_labels():
    assert create_unnamed_label_map(10).match_names(["0", "9"], "data") == [0, 9]
    assert create_unnamed_label_map(12).match_names([LabelIndex(10), LabelIndex(2)], "data") == [10, 2]


def test_stated_classes_are_indexed_by_integer_labels_and_matched_by_numeric_names():
    label_map = LabelMap(IMAGEFOLDER_ORDER, accepts_indices=True)
    assert label_map.match_names([LabelIndex(10), LabelIndex(2)], "data") == [10, 2]
    assert label_map.match_names(["10", "2"], "data") == [2, 4]
    with pytest.raises(InputError, match="need not be its output indices"):
        LabelMap(("1", "2", "3"), accepts_indices=True).match_names(["0", "1", "2"], "data")


def test_integer_labels_match_stored_numeric_names_only_if_those_ascend():
    assert LabelMap(("1", "2", "3")).match_names([LabelIndex(1), LabelIndex(2)], "data") == [0, 1]
    with pytest.raises(InputError, match="could be output indices or the model's class names"):
        LabelMap(IMAGEFOLDER_ORDER).match_names([LabelIndex(10), LabelIndex(2)], "data")


@pytest.mark.parametrize("numbers", [range(2), range(1, 4), [3, 8], range(200), [*range(50), *range(60, 200)]])
def test_own_numbering_is_not_read_as_imagenet_indices(numbers):
    with pytest.raises(InputError, match="look like its own numbering"):
        LabelMap(get_imagenet_ids()).match_names(list(map(str, numbers)), "data")


@pytest.mark.parametrize("indices", [range(1000), range(990), range(0, 1000, 5), [2, 10, 100]])
def test_imagenet_indices_are_matched(indices):
    assert LabelMap(get_imagenet_ids()).match_names(list(map(str, indices)), "data") == list(indices)


def test_imagenet_lemma_list_is_resolved_by_position_unless_reordered():
    names = [lemmas.split(",")[0] for lemmas in get_imagenet_lemmas().values()]
    names[5] = "a reworded name"
    assert resolve_class_list(tuple(names)) == get_imagenet_ids()
    names[:2] = names[1::-1]
    resolved_names = resolve_class_list(tuple(names))
    assert (resolved_names[0], resolved_names[134], len(set(resolved_names))) == ("goldfish", "crane (134)", 1000)


def test_repeated_class_names_match_the_outputs_of_a_model_with_the_same_list():
    names = ("crane", "owl", "crane")
    assert LabelMap(names).match_names(resolve_class_list(names), "data") == [0, 1, 2]
    with pytest.raises(InputError, match=r"'crane' could be crane \(0\) or crane \(2\)"):
        LabelMap(names).match_names(["crane"], "data")
