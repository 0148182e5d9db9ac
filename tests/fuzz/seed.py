"""Writes the fuzzers' first inputs into the folder given."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import torch

EXPRESSIONS = [
    "4*((seq + 3)//4) - min(a, 2*b) % 7 + max(a*b, 3)**2",
    "a % 4 == 0 and not (1 <= b < 9 or a*b != 12)",
    "min(a, 5) + a//2 <= 2*a",
    "Add(FloorDiv(Symbol('s0', positive=True, integer=True), Integer(2)), Integer(-1))",
    "And(Eq(PythonMod(s0, 2), 0), StrictLessThan(CeilToInt(IntTrueDiv(s0, 3)), Max(s1, 2)))",
    "TruncToInt(Mul(Float('1.5', precision=53), ToFloat(Pow(s0, 2)), Rational(1, 2)))",
]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        modal = torch.nn.Dropout(), torch.nn.LayerNorm(2)
        self.layers = torch.nn.Sequential(torch.nn.Embedding(4, 2), torch.nn.Linear(2, 2), *modal)
        self.norm = torch.nn.BatchNorm1d(2)

    def forward(self, ids):
        with torch.no_grad():
            steps = torch.arange(ids.shape[1])[:, None]
        hidden = self.norm(self.layers(ids).add_(steps).mT).mT.contiguous()
        hidden = torch.nn.functional.scaled_dot_product_attention(*[hidden] * 3, dropout_p=0.1)
        return hidden.view(-1, 4) if ids.shape[1] % 2 == 0 else hidden


def main(root):
    for name in ("archive", "expression", "plan"):
        (root / name).mkdir(parents=True, exist_ok=True)
    for index, text in enumerate(EXPRESSIONS):
        (root / "expression" / f"seed{index}").write_text(text)
    shutil.copy(Path(__file__).parents[1] / "shape_infer/plan/version_1.json", root / "plan")

    ids = torch.zeros(2, 4, dtype=torch.long)
    program = torch.export.export(Model(), (ids,), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    torch.export.save(program, root / "archive/stored.pt2")
    with (
        zipfile.ZipFile(root / "archive/stored.pt2") as stored,
        zipfile.ZipFile(root / "archive/deflated.pt2", "w", zipfile.ZIP_DEFLATED) as deflated,
    ):
        for name in stored.namelist():
            deflated.writestr(name, stored.read(name))
        text = stored.read("stored/models/model.json")
    # Without the fields that the reader skips, more mutations land on those that it reads.
    unread = {"strides", "storage_offset", "torch_fn", "kind", "module_call_graph"}
    graph = json.loads(text, object_hook=lambda o: {k: v for k, v in o.items() if k not in unread})
    (root / "archive/graph.json").write_text(json.dumps(graph, separators=(",", ":")))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
