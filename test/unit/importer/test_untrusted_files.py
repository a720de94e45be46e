"""Reading a `.pt2` runs no code from it. Each altered file would only create an empty marker, or import a module."""

import collections
import dataclasses
import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support import torchao_models
from torch.export import Dim

from scaledmm import InputError, load_program, save_program

GRAPH = "models/model.json"
TOUCH = "open('marker','w').close()"
UNQUOTED_TOUCH = f"open({'+'.join(f'chr({ord(letter)})' for letter in 'marker')},chr(119)).close()"


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("marker"),)


class Small(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.table = torch.nn.Parameter(torch.ones(4)), torch.arange(4.0)

    def forward(self, x, mode, *, more):
        with torch.no_grad():
            return x * self.weight + self.table + more["y"]


def members_of(program, folder):
    save_program(program, folder / "m.pt2")
    with zipfile.ZipFile(folder / "m.pt2") as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    args, kwargs = (torch.ones(3, 4), "fast"), {"more": {"y": torch.ones(4)}}
    shapes = {"x": {0: Dim("rows")}, "mode": None, "more": {"y": None}}
    return members_of(torch.export.export(Small(), args, kwargs, dynamic_shapes=shapes), tmp_path_factory.mktemp("m"))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("touching.py").write_text(TOUCH)
    yield
    sys.modules.pop("touching", None)


def written(members):
    with zipfile.ZipFile("altered.pt2", "w") as archive:
        for name, data in members.items():
            archive.writestr(f"altered/{name}", data)
    return "altered.pt2"


def saved(value):
    torch.save(value, data := io.BytesIO())
    return data.getvalue()


def payload(kind, data, **changes):
    def alter(members):
        name = f"data/{kind}/model_{kind}_config.json"
        listing = json.loads(members[name])
        (entry,) = listing["config"].values()
        entry.update(use_pickle=True, **changes)
        return {name: json.dumps(listing), f"data/{kind}/{entry['path_name']}": data}

    return alter


def replaced(old, new):
    """In every string of the JSON members."""

    def alter(members):
        before, after = (json.dumps(text)[1:-1].encode() for text in (old, new))
        assert before in members[GRAPH]
        return {name: data.replace(before, after) for name, data in members.items() if name.endswith(".json")}

    return alter


def edited(*path, to):
    def alter(members):
        owner = graph = json.loads(members[GRAPH])
        for key in path[:-1]:
            owner = owner[key]
        owner[path[-1]] = to
        return {GRAPH: json.dumps(graph)}

    return alter


def result_tree(kind, context):
    tree = {"type": kind, "context": context, "children_spec": [{"type": None, "context": None, "children_spec": []}]}
    return edited(*CALL, "out_spec", to=json.dumps([1, tree]))


def example(*args, **kwargs):
    return lambda _: {"data/sample_inputs/model.pt": saved((args, kwargs))}


NODE, CALL = ("graph_module", "graph", "nodes", 0), ("graph_module", "module_call_graph", 0, "signature")
SIZE = ("graph_module", "graph", "tensor_values", "x", "sizes", 0, "as_expr", "expr_str")
FACTORY = {"default_factory_module": "touching", "default_factory_name": "__name__", "dict_context": ["y"]}
ALTERATIONS = {
    "example inputs": example(Touches()),
    "a weight": payload("weights", saved(Touches())),
    "a constant": payload("constants", saved(Touches())),
    "an opaque object": payload("constants", pickle.dumps(Touches()), path_name="opaque_obj_0", tensor_meta=None),
    "weights in the older layout": lambda _: {"data/weights/model.pt": saved({"weight": Touches()})},
    "constants in the older layout": lambda _: {"data/constants/model.pt": pickle.dumps(Touches(), 2)},
    "a size": edited(*SIZE, to=f"{TOUCH} or Integer(3)"),
    "a size in a string": edited(*SIZE, to=f'Max("{TOUCH} or 1", Integer(3))'),
    "a symbol's name": edited(*SIZE, to=f"Symbol('({UNQUOTED_TOUCH})', integer=True)"),
    "a guard": edited("guards_code", to=[f"{TOUCH} is None"]),
    "a key in a guard": edited("guards_code", to=[f"""1 or L['"+str({UNQUOTED_TOUCH})+"'].size()[0]"""]),
    "a method in a guard": edited("guards_code", to=["L['x'].detach().numpy().tofile('marker') is None"]),
    "a placeholder's name": replaced("more_y", f"more_y={UNQUOTED_TOUCH}"),
    "an argument's name": edited(*CALL, "forward_arg_names", 2, to=f"more={TOUCH}"),
    "a keyword's name": replaced('\\"more\\"', f"\\\"more'+({UNQUOTED_TOUCH} or str())+'\\\""),
    "a key of the example": example(torch.ones(3, 4), "fast", more={f'"+str({UNQUOTED_TOUCH})+"': torch.ones(4)}),
    "a string input": replaced("fast", f"fast'+str({UNQUOTED_TOUCH} or str())+'"),
    "a string for a number": edited("graph_module", "graph", "inputs", 3, to={"as_int": f"'+str({UNQUOTED_TOUCH})+'"}),
    "a constant's name": replaced("table", f'table"+({UNQUOTED_TOUCH} or str())+"'),
    "a function as an op": edited(*NODE, "target", to="torch.os.system"),
    "an op that opens a file": edited(*NODE, "target", to="torch.ops.aten.from_file.default"),
    "an op that unpickles": edited(*NODE, "target", to="torch.ops.debugprims.load_tensor.default"),
    "an enum's module": result_tree(
        "builtins.dict", json.dumps([{"__enum__": True, "fqn": "touching:E", "name": "A"}])
    ),
    "a defaultdict's module": result_tree("collections.defaultdict", FACTORY),
}


@pytest.mark.parametrize("case", ALTERATIONS)
def test_what_could_run_code_is_refused(ordinary, case):
    with pytest.raises(InputError, match=r"could run code.*torch.export.load"):
        load_program(written(ordinary | ALTERATIONS[case](ordinary)))
    assert not Path("marker").exists()


def test_other_programs_and_machine_code_in_the_archive_are_not_read(ordinary):
    others = {name.replace("model", "other").replace("others", "models"): data for name, data in ordinary.items()}
    others |= {"data/sample_inputs/other.pt": saved(Touches()), "data/aotinductor/model/model.so": b"no library"}
    program = load_program(written(others | ordinary))
    assert program.module()(torch.ones(2, 4), "fast", more={"y": torch.ones(4)}).tolist() == [[2, 3, 4, 5]] * 2
    assert not Path("marker").exists()


def test_a_pickle_cannot_rename_the_parts_of_torchaos_tensor(ordinary):
    weight = torchao_models.quantised_mlp("mxfp8", 32)[0].weight
    weight.tensor_data_names = ["qdata", f"scale;{UNQUOTED_TOUCH}"]
    with pytest.raises(InputError, match="MXTensor whose 'tensor_data_names' is replaced"):
        load_program(written(ordinary | payload("weights", saved(weight))(ordinary)))


@dataclasses.dataclass
class Batch:
    rows: torch.Tensor


Pair = collections.namedtuple("Pair", "first second")
torch.export.register_dataclass(Batch, serialized_type_name="untrusted.Batch")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="untrusted.Pair")


class Varied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleDict({"up-1": torch.nn.Linear(4, 4)})
        self.empty = torch.nn.Buffer(torch.ones(0, 4))

    def forward(self, batch, pair):
        x = torch.cat([batch.rows, self.empty])[:: pair.second]
        torch._check(x.shape[0] % 7 != 0, lambda: 'it\'s "seven"')
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.parts["up-1"](x),))
        scale = torch.sym_float(x.shape[0]) ** 0.5 * torch.sym_max(x.shape[0] // 2, 3)
        return {"it's": torch.nn.functional.gelu(y, approximate="tanh") * scale, "some": pair.first.nonzero()}


def test_what_export_really_writes_is_read():
    module, args = Varied(), (Batch(torch.randn(9, 4)), Pair(torch.tensor([0, 1, 1]), 2))
    shapes = torch.export.ShapesCollection()
    shapes[args[0].rows] = {0: Dim.DYNAMIC}
    program = torch.export.export(module, args, dynamic_shapes=shapes)
    assert program._guards_code
    for each in program, program.run_decompositions():
        save_program(each, "m.pt2")
        torch.testing.assert_close(load_program("m.pt2").module()(*args), module(*args))
