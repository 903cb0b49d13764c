"""Cutting, shrinking and spelling a listing, with no compiler."""

import ast
from dataclasses import replace

import pytest

from fusecheck.plan.listing import INPUT, OPAQUE, OUTPUT, Listing, Node, Tensor
from fusecheck.repro.cut import Cut
from fusecheck.repro.script import script_of
from fusecheck.repro.shrink import Budget, shrink

ROWS = Tensor("float32", [4, 8], [8, 1], "cpu")
AMPLE = Budget(trials=200, seconds=60, patience=20)


def op(name, *args, tensor=ROWS, **more):
    return Node(name, [{"node": x} if type(x) is int else x for x in args], tensor=tensor, **more)


def chain(*names, **more):
    """One input, and the ops in turn."""
    nodes = [op(f"aten.{name}.default", at) for at, name in enumerate(names)]
    return Listing([Node(INPUT, tensor=ROWS), *nodes, op(OUTPUT, len(names), tensor=None)], **more)


def whole(listing):
    return Cut.of(listing, range(len(listing.nodes)))


def loaded(cut):
    names = {"__name__": "repro"}
    exec(script_of(cut).text((), ()), names)
    return names


def test_a_listing_survives_packing():
    listing = chain("sin", sizes={"n": 8}, checks=[("n%4", "==", 0)], options={"x": False})
    listing.nodes[0].tensor = Tensor("int64", [], [], "cuda", storage=0)
    assert Listing.unpack(listing.packed()) == listing


@pytest.mark.parametrize(
    "change", [{"sizes": {"torch": 8}}, {"dataflow": [9]}, {"nodes": [op("aten.sin.default", 0)]}]
)
def test_a_damaged_listing_is_refused(change):
    with pytest.raises(ValueError, match=r"no capture gives|not listed|not made before"):
        Listing.unpack(replace(chain("sin"), **change).packed())


def test_only_the_ops_and_options_that_matter_are_left():
    options = {"combo_kernels": True, "max_fusion_size": 1, "split_reductions": False}
    listing = chain(*["exp"] * 20, "sin", *["neg"] * 9, "cos", *["exp"] * 20, options=options)

    def shows(cut):
        text = script_of(cut).definitions
        return all(x in text for x in (".sin()", ".cos()", "max_fusion_size")) and "x1" not in text

    text = script_of(shrink(whole(listing), shows, AMPLE)[-1]).definitions
    assert "return [x0.sin().cos()]" in text and 'options = {"max_fusion_size": 1}' in text


def test_shrinking_stops_at_its_budget():
    tried = []
    first = whole(chain(*["exp"] * 40))
    assert shrink(first, tried.append, replace(AMPLE, trials=5)) == [first]
    assert len(tried) == 5


@pytest.mark.parametrize(
    ("shape", "strides"),
    [([4, 8], [1, 4]), ([4, 8], [16, 1]), ([4, 8], [0, 1]), ([2, 3, 4, 5], [60, 1, 15, 3])],
)
def test_inputs_have_the_real_layout(shape, strides):
    listing = chain("sin")
    listing.nodes[0].tensor = Tensor("bfloat16", shape, strides, "cpu")
    (given,) = loaded(whole(listing))["inputs"]()
    assert (list(given.shape), list(given.stride())) == (shape, strides)


@pytest.mark.parametrize(
    ("shape", "strides", "example"),
    [(["n//4", 8], [8, 1], (16, 8)), ([2, "3*n"], ["3*n", 1], (2, 192))],
)
def test_a_computed_size_is_computed_from_a_dynamic_one(shape, strides, example):
    listing = chain("sin", sizes={"n": 64})
    listing.nodes[0].tensor = Tensor("float32", shape, strides, "cpu")
    script = loaded(whole(listing))
    inputs = script["inputs"]()
    assert script["fn"](*inputs)[0].shape == example
    assert [x.shape[at] for x in inputs for at in getattr(x, "_dynamo_dynamic_indices", ())] == [64]


def test_a_read_does_not_move_past_a_write():
    nodes = [Node(INPUT, tensor=ROWS), op("aten.sin.default", 0)]
    nodes += [op("aten.zero_.default", 0, writes=[0]), op("aten.neg.default", 1)]
    script = loaded(whole(Listing([*nodes, op(OUTPUT, 3, tensor=None)])))
    (x,) = script["inputs"]()
    expected = -x.sin()
    assert script["fn"](x)[0].equal(expected) and not x.any()


def test_a_custom_op_gets_a_stand_in_with_its_results_and_writes():
    column = Tensor("int32", [4, 1], [1, 1], "cpu")
    nodes = [Node(INPUT, tensor=ROWS), op(OPAQUE, 0, tensor=None, parts=[ROWS, column], writes=[0])]
    nodes.append(Node("operator.getitem", [{"node": 1}, 1], tensor=column))
    script = loaded(whole(Listing([*nodes, op(OUTPUT, 2, tensor=None)])))
    (x,) = script["inputs"]()
    before = x.clone()
    (result,) = script["fn"](x)
    assert (result.shape, str(result.dtype)) == ((4, 1), "torch.int32") and not x.equal(before)


@pytest.mark.parametrize(
    "argument",
    ["/home/me/weights.bin", {"size": "print(1)"}, {"torch": "load"}, {"device": "cpu'+'"}],
    ids=str,
)
def test_text_in_a_listing_does_not_become_code(argument):
    listing = chain("sin")
    listing.nodes[1].args.append(argument)
    with pytest.raises(ValueError, match=r"is no |cannot hold"):
        script_of(whole(listing))


def test_options_that_name_programs_and_remarks_stay_out_of_the_code():
    options = {"cpp.cxx": "sh", 'a": print(), "b': 1, "combo_kernels": True}
    script = script_of(whole(chain("sin", options=options)))
    text = script.text(["first\rimport os\nimport os"], ())
    imports = [x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Import)]
    assert [x.names[0].name for x in imports] == ["torch"]
    assert 'options = {"combo_kernels": True}' in text
